"""Many sensors and one detector, joined by NATS JetStream. Only `connection` needs the extra."""
