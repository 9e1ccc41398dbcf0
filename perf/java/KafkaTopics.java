import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RetriableException;

/**
 * Given a server, a name and a number of partitions, creates a topic; given only a server, deletes
 * all. Kafka's own command ends the JVM when it is done.
 */
public final class KafkaTopics {
  private static final int ATTEMPTS_MAX = 200;

  public static void main(String[] arguments) throws Exception {
    try (var admin = Admin.create(Map.of("bootstrap.servers", arguments[0]))) {
      if (arguments.length == 1) {
        admin.deleteTopics(admin.listTopics().names().get()).all().get();
      } else {
        var topic = new NewTopic(arguments[1], Integer.parseInt(arguments[2]), (short) 1);
        admin.createTopics(List.of(topic.configs(Map.of("flush.messages", "1")))).all().get();
        // A batch sent before its partition has a leader is overtaken, and then refused for good.
        var ends = new HashMap<TopicPartition, OffsetSpec>();
        for (int index = 0; index < topic.numPartitions(); index++) {
          ends.put(new TopicPartition(topic.name(), index), OffsetSpec.latest());
        }
        awaitLeaders(admin, ends);
      }
    }
  }

  private static void awaitLeaders(Admin admin, Map<TopicPartition, OffsetSpec> ends)
      throws Exception {
    for (int attempt = 1; ; attempt++) {
      try {
        admin.listOffsets(ends).all().get();
        return;
      } catch (ExecutionException error) {
        if (!(error.getCause() instanceof RetriableException) || attempt == ATTEMPTS_MAX) {
          throw error;
        }
        Thread.sleep(50);
      }
    }
  }
}
