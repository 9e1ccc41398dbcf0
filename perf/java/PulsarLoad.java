import java.nio.ByteBuffer;
import java.util.BitSet;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.client.api.SizeUnit;

/** An end-to-end run with Pulsar's stock Java client. A message begins with its time and index. */
public final class PulsarLoad {
  public static void main(String[] arguments) throws Exception {
    var load = new Load(arguments);
    var consume = load.new Meter();
    var arrived = new Semaphore(0);
    var builder = PulsarClient.builder().serviceUrl(load.text("url")).memoryLimit(0, SizeUnit.BYTES);
    try (var writing = builder.build();
        var reading = builder.build()) {
      for (int index = 0; index < load.number("subscriptions"); index++) {
        subscribe(reading, load, "load-" + index, consume, arrived);
      }
      var producer =
          writing
              .newProducer()
              .topic(load.text("topic"))
              .maxPendingMessages(0)
              .enableBatching(load.number("batch") > 1)
              .batchingMaxMessages(load.number("batch"))
              .batchingMaxBytes(load.number("batch") * load.number("size"))
              .batchingMaxPublishDelay(1, TimeUnit.MILLISECONDS)
              .create();
      byte[] noise = load.noise();
      long sent =
          load.publish(
              (index, due) -> {
                byte[] payload = ByteBuffer.wrap(noise.clone()).putLong(due).putLong(index).array();
                producer.sendAsync(payload).whenComplete((id, error) -> load.confirm(due, error));
              });
      int expected = Math.toIntExact(sent * load.number("subscriptions"));
      if (!arrived.tryAcquire(expected, Load.TIMEOUT_SECONDS, TimeUnit.SECONDS)) {
        throw new IllegalStateException(arrived.availablePermits() + " arrived, of " + expected);
      }
      load.report(consume);
      // Each takes seconds to close.
      CompletableFuture.allOf(writing.closeAsync(), reading.closeAsync()).get();
    }
  }

  private static void subscribe(
      PulsarClient client, Load load, String name, Load.Meter consume, Semaphore arrived)
      throws Exception {
    var seen = new BitSet();
    client
        .newConsumer(Schema.BYTEBUFFER)
        .topic(load.text("topic"))
        .subscriptionName(name)
        .receiverQueueSize(load.number("window"))
        .poolMessages(true)
        .messageListener(
            (consumer, message) -> {
              ByteBuffer payload = message.getValue();
              long due = payload.getLong(payload.position());
              int index = (int) payload.getLong(payload.position() + Long.BYTES);
              if (!seen.get(index)) {
                seen.set(index);
                consume.record(due);
                arrived.release();
              }
              consumer.acknowledgeCumulativeAsync(message);
              message.release();
            })
        .subscribe();
  }
}
