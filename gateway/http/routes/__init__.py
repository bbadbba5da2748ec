"""Each route translates a request into a job, and picks the wire format of its reply."""
