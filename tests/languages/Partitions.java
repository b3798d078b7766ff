// For each line of standard input, prints where Kafka's producer puts that key, for each count of partitions given.
import java.nio.charset.StandardCharsets;
import org.apache.kafka.clients.producer.internals.BuiltInPartitioner;
import org.apache.kafka.common.serialization.StringSerializer;

public class Partitions {
    public static void main(String[] counts) throws Exception {
        var serializer = new StringSerializer();
        for (String key : new String(System.in.readAllBytes(), StandardCharsets.UTF_8).split("\n")) {
            byte[] bytes = serializer.serialize("topic", key);
            for (String count : counts) {
                System.out.println(BuiltInPartitioner.partitionForKey(bytes, Integer.parseInt(count)));
            }
        }
    }
}
