"""Chats whose every turn extends the ids of the last: matching, extending and storing turns."""
