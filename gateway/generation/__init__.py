"""The one stream state machine. Every route makes a `Job`, and reads `Update`s through a `Sink`."""
