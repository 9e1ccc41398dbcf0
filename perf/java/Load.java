import java.util.HashMap;
import java.util.Map;
import java.util.StringJoiner;
import java.util.concurrent.Semaphore;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;
import org.HdrHistogram.Histogram;

/** The schedule, the window and the figures of one run, all as `geminga perf run` has them. */
final class Load {
  static final int TIMEOUT_SECONDS = 30;

  interface Sender {
    /** Sends without waiting, and calls {@link Load#confirm} once that has ended. */
    void send(long index, long dueNanos) throws Exception;
  }

  /** The messages that passed one point: their receipts, or their consumers. */
  final class Meter {
    private final Histogram nanos = new Histogram(TimeUnit.HOURS.toNanos(1), 3);
    private long last;

    void record(long due) {
      long now = System.nanoTime();
      if (due >= measuredFrom) {
        synchronized (this) {
          nanos.recordValue(now - due);
          last = Math.max(last, now);
        }
      }
    }

    private double micros(double percentile) {
      return nanos.getValueAtPercentile(percentile) / 1e3;
    }

    synchronized String json() {
      var curve = new StringJoiner(", ", "[", "]");
      for (int point = 1; point <= 40 && Math.pow(10, point / 8.0) <= nanos.getTotalCount(); point++) {
        double percentile = 100 * (1 - Math.pow(10, -point / 8.0));
        curve.add("[" + percentile + ", " + micros(percentile) + "]");
      }
      String latency =
          "{'p50_us': %f, 'p99_us': %f, 'p99_9_us': %f, 'curve': %s}"
              .formatted(micros(50), micros(99), micros(99.9), curve);
      return "{'messages': %d, 'seconds': %f, 'latency': %s}"
          .formatted(nanos.getTotalCount(), (last - measuredFrom) / 1e9, latency);
    }
  }

  private final Map<String, String> arguments = new HashMap<>();
  private final Meter publish = new Meter();
  private final Semaphore window;
  private volatile long measuredFrom;
  private long measuredFromUnixMillis;
  private volatile Throwable failure;

  Load(String[] pairs) {
    for (String pair : pairs) {
      String[] parts = pair.split("=", 2);
      arguments.put(parts[0], parts[1]);
    }
    window = new Semaphore(number("window"));
  }

  String text(String name) {
    return arguments.get(name);
  }

  int number(String name) {
    return Integer.parseInt(text(name));
  }

  byte[] noise() {
    var bytes = new byte[number("size")];
    ThreadLocalRandom.current().nextBytes(bytes);
    return bytes;
  }

  /** Returns how many were sent, warm-up included, once all are confirmed. */
  long publish(Sender sender) throws Exception {
    long start = System.nanoTime();
    long rate = number("rate");
    measuredFrom = start + TimeUnit.SECONDS.toNanos(number("warmUp"));
    measuredFromUnixMillis = System.currentTimeMillis() + 1000L * number("warmUp");
    long end = measuredFrom + (long) (Double.parseDouble(text("seconds")) * 1e9);
    long limit = Long.parseLong(text("messages"));
    long sent = 0;
    for (; sent < limit && failure == null; sent++) {
      take(1);
      long due = rate == 0 ? System.nanoTime() : start + (long) (sent * 1e9 / rate);
      if (due >= end) {
        window.release();
        break;
      }
      for (long early; rate > 0 && (early = due - System.nanoTime()) > 0; ) {
        LockSupport.parkNanos(early);
      }
      sender.send(sent, due);
    }
    take(number("window"));
    check();
    return sent;
  }

  private void take(int places) throws InterruptedException {
    if (!window.tryAcquire(places, TIMEOUT_SECONDS, TimeUnit.SECONDS)) {
      throw new IllegalStateException("receipts have stopped coming");
    }
  }

  void confirm(long due, Throwable error) {
    if (error == null) {
      publish.record(due);
    } else {
      fail(error);
    }
    window.release();
  }

  void fail(Throwable error) {
    failure = error;
  }

  void check() {
    if (failure != null) {
      throw new IllegalStateException(failure);
    }
  }

  /** There is no `consume` if nobody was subscribed. */
  void report(Meter consume) {
    check();
    String json =
        "{'measured_from_unix_ms': %d, 'publish': %s, 'consume': %s}"
            .formatted(measuredFromUnixMillis, publish.json(), consume == null ? null : consume.json());
    System.out.println(json.replace('\'', '"'));
  }
}
