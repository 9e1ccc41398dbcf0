import java.util.ArrayList;
import java.util.concurrent.TimeUnit;
import org.apache.bookkeeper.client.BookKeeper;
import org.apache.bookkeeper.client.LedgerHandle;
import org.apache.bookkeeper.client.api.BKException;
import org.apache.bookkeeper.client.api.LedgerEntries;
import org.apache.bookkeeper.conf.ClientConfiguration;

/** Writes ledgers with BookKeeper's client, set up as Pulsar's is, then reads and deletes them. */
public final class LedgerLoad {
  private static final int READ_BYTES = 1 << 20;

  public static void main(String[] arguments) throws Exception {
    var load = new Load(arguments);
    var configuration = new ClientConfiguration().setUseV2WireProtocol(true).setThrottleValue(0);
    configuration.setAddEntryTimeout(Load.TIMEOUT_SECONDS).setReadEntryTimeout(Load.TIMEOUT_SECONDS);
    configuration.setMetadataServiceUri(load.text("url"));
    try (var client = new BookKeeper(configuration)) {
      var ledgers = new ArrayList<LedgerHandle>();
      for (int index = 0; index < load.number("ledgers"); index++) {
        ledgers.add(
            client.createLedger(
                load.number("ensemble"),
                load.number("writeQuorum"),
                load.number("ackQuorum"),
                BookKeeper.DigestType.CRC32C,
                new byte[0]));
      }
      byte[] payload = load.noise();
      long sent =
          load.publish(
              (index, due) ->
                  ledgers
                      .get((int) (index % ledgers.size()))
                      .asyncAddEntry(
                          payload, (code, ledger, entry, none) -> load.confirm(due, error(code)), null));
      long read = 0;
      for (var ledger : ledgers) {
        ledger.close();
        read += readBack(ledger, payload.length);
        client.deleteLedger(ledger.getId());
      }
      if (read != sent) {
        throw new IllegalStateException(read + " entries were read back, of " + sent);
      }
      load.report(null);
    }
  }

  private static Throwable error(int code) {
    return code == BKException.Code.OK ? null : new BKException(code);
  }

  private static long readBack(LedgerHandle ledger, int size) throws Exception {
    int count = Math.max(1, READ_BYTES / size);
    long next = 0;
    while (next <= ledger.getLastAddConfirmed()) {
      long left = ledger.getLastAddConfirmed() + 1 - next;
      var reading = ledger.batchReadAsync(next, Math.clamp(left, 1, count), 2 * count * size);
      try (LedgerEntries entries = reading.get(Load.TIMEOUT_SECONDS, TimeUnit.SECONDS)) {
        long first = next;
        for (var entry : entries) {
          if (entry.getEntryId() != next++ || entry.getEntryBuffer().readableBytes() != size) {
            throw new IllegalStateException("entry " + entry.getEntryId() + " is not as written");
          }
        }
        if (next == first) {
          throw new IllegalStateException("entry " + next + " is missing");
        }
      }
    }
    return next;
  }
}
