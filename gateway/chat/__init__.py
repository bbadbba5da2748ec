"""Messages to prompt ids, replies back to messages, and conversations that keep their ids."""
