// Publishes one step with the stock Kafka client and Jackson:
//   java -cp "$(python infra/local_kafka.py --classpath)" examples/PublishStep.java HOST:PORT LEDGER SESSION
import com.fasterxml.jackson.databind.ObjectMapper;
import java.time.Instant;
import java.util.Map;
import java.util.UUID;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

public class PublishStep {
    public static void main(String[] args) throws Exception {
        String brokers = args[0], topic = args[1] + ".steps", session = args[2];
        String step = new ObjectMapper().writeValueAsString(Map.of(
            "session_id", session,
            "agent_id", "underwriter",
            "step_type", "decision",
            "content", "approve",
            // The rest is optional.
            "metadata", Map.of("score", 720),
            "created_at", Instant.now().toString(),
            "step_id", UUID.randomUUID().toString(), // The same record sent again is sealed once.
            "salt", UUID.randomUUID().toString())); // The step can't be guessed from its hash.

        Map<String, Object> settings = Map.of("bootstrap.servers", brokers);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            // The key is the session id. get() throws unless the log has the step.
            System.out.println(producer.send(new ProducerRecord<>(topic, session, step)).get());
        }
    }
}
