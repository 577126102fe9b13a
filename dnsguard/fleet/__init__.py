"""Many sensors and one detector, joined by NATS JetStream. Only `link` needs the extra."""
