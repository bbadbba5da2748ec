"""The shape of every request, event and error. The OpenAPI document is made from these."""
