"""The wire protocols. Each only translates: a body into neutral terms, and a reply into bytes."""
