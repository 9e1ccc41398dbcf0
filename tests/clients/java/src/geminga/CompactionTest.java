package geminga;

import static org.apache.pulsar.client.api.SubscriptionType.Exclusive;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.util.List;
import java.util.Map;
import org.apache.pulsar.client.admin.LongRunningProcessStatus.Status;
import org.apache.pulsar.client.api.CompressionType;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.Schema;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Compacted topics, and the table views that read them. */
final class CompactionTest extends ClientFixture {
    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aTopicThatEndsInTombstonesGivesItsLiveKeysAndThenNothing(boolean batched) throws Exception {
        var producer = batched ? batchesOfTen().compressionType(CompressionType.LZ4).create() : unbatched().create();
        publish(producer, 0, 2 * KEYS);
        for (int key : range(3, KEYS)) {
            producer.newMessage().key("key-" + key).value(null).sendAsync();
        }
        producer.flush();
        compact();
        assertEquals(range(KEYS, KEYS + 3), readCompacted());
        ADMIN.topics().unload(topic);
        assertEquals(range(KEYS, KEYS + 3), readCompacted());
    }

    @Test
    void aCompactedReaderGoesOnIntoNewerMessagesAndOthersSeeEverything() throws Exception {
        var plain = consumer(Exclusive).subscribe();
        var producer = unbatched().create();
        publish(producer, 0, 2 * KEYS);
        compact();
        publish(producer, 2 * KEYS, 3 * KEYS);
        assertEquals(range(KEYS, 3 * KEYS), readCompacted());
        assertEquals(range(0, 3 * KEYS), numbersOf(receive(plain, 3 * KEYS)));
    }

    @Test
    void aThresholdCompactsWithoutARequest() throws Exception {
        publish(unbatched().create(), 0, 3 * KEYS);
        ADMIN.topicPolicies().setCompactionThreshold(topic, 100);
        await(range(2 * KEYS, 3 * KEYS), this::readCompacted);
    }

    @Test
    void aTableViewStartsFromTheCompactedKeysAndFollowsChanges() throws Exception {
        var producer = client.newProducer(Schema.STRING).topic(topic).create();
        producer.newMessage().key("a").value("old").send();
        producer.newMessage().key("a").value("new").send();
        producer.newMessage().key("b").value("brief").send();
        compact();
        var table = client.newTableView(Schema.STRING).topic(topic).create();
        assertEquals(Map.of("a", "new", "b", "brief").entrySet(), table.entrySet());

        try (var reader = client.newReader(Schema.STRING).topic(topic)
                .startMessageId(MessageId.earliest).readCompacted(true).create()) {
            producer.newMessage().key("b").value(null).send();
            var last = producer.newMessage().key("c").value("late").send();
            // A refresh waits for the message that the broker names here.
            assertEquals(0, reader.getLastMessageIds().get(0).compareTo(last));
        }
        table.refresh();
        // The client notes a message as read before it applies it, so a refresh can end just too early.
        await(Map.of("a", "new", "c", "late").entrySet(), table::entrySet);
    }

    private void compact() throws Exception {
        assertEquals(Status.NOT_RUN, ADMIN.topics().compactionStatus(topic).status);
        ADMIN.topics().triggerCompaction(topic);
        await(Status.SUCCESS, () -> ADMIN.topics().compactionStatus(topic).status);
    }

    private List<Integer> readCompacted() throws Exception {
        try (var reader = readerFrom(MessageId.earliest).readCompacted(true).create()) {
            return numbersOf(readAvailable(reader));
        }
    }
}
