import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Rules of the kind that a managed cluster has. */
public class ManagedPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata topic) {
        if (topic.topic().startsWith("__")) return; // Kafka's own.
        Map<String, String> settings = topic.configs();
        if (settings.containsKey("unclean.leader.election.enable"))
            throw new PolicyViolationException("unclean.leader.election.enable may not be set");
        if (Long.parseLong(settings.getOrDefault("max.message.bytes", "0")) > 8 << 20)
            throw new PolicyViolationException("max.message.bytes may be 8388608 at most");
        if (topic.topic().startsWith("brief") && "-1".equals(settings.get("retention.ms")))
            throw new PolicyViolationException("retention.ms must be finite");
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
