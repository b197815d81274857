"""The clients. The plans and `cursor` decide what to send; `blocking` and `asynchronous` only send it."""
