"""The wire contract: messages, generated stubs, and conversion to and from our values."""
