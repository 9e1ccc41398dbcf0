import java.io.File;
import java.net.InetSocketAddress;
import org.apache.bookkeeper.conf.ServerConfiguration;
import org.apache.bookkeeper.server.Main;
import org.apache.bookkeeper.server.conf.BookieConfiguration;
import org.apache.bookkeeper.util.LocalBookKeeper;
import org.apache.zookeeper.server.ServerCnxnFactory;
import org.apache.zookeeper.server.ZooKeeperServer;

/**
 * Given a file of settings, a port for ZooKeeper and one for each bookie, starts them all.
 *
 * <p>LocalBookKeeper only prepares the metadata. Its own ZooKeeper has sessions too short to be
 * frozen, and its own bookies fail their cookie check with DbLedgerStorage, the faster storage.
 */
public final class Bookies {
  private static final String HOST = "127.0.0.1";
  private static final int SESSION_MILLIS = 86_400_000;

  public static void main(String[] arguments) {
    try {
      run(arguments);
    } catch (Throwable error) {
      // ZooKeeper's threads would keep the JVM alive.
      System.out.println("Cannot start: " + error + ", at " + error.getStackTrace()[0]);
      Runtime.getRuntime().halt(1);
    }
  }

  private static void run(String[] arguments) throws Exception {
    int port = Integer.parseInt(arguments[1]);
    var zookeeper = new ZooKeeperServer(new File("zookeeper"), new File("zookeeper"), 2000);
    zookeeper.setMinSessionTimeout(SESSION_MILLIS);
    zookeeper.setMaxSessionTimeout(SESSION_MILLIS);
    ServerCnxnFactory.createFactory(new InetSocketAddress(HOST, port), 100).startup(zookeeper);

    var configuration = new ServerConfiguration();
    configuration.loadConf(new File(arguments[0]).toURI().toURL());
    new LocalBookKeeper(0, configuration, "settings", true, "", HOST, port).start();
    for (int index = 2; index < arguments.length; index++) {
      var own = new ServerConfiguration((ServerConfiguration) configuration.clone());
      own.setBookiePort(Integer.parseInt(arguments[index]));
      own.setJournalDirName("journal" + index).setLedgerDirNames(new String[] {"ledgers" + index});
      Main.buildBookieServer(new BookieConfiguration(own)).start();
    }
    System.out.println("BOOKIES READY");
    Thread.currentThread().join();
  }
}
