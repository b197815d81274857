"""Times runs through the Python client. Takes a URL and a count, and the message on stdin."""

import statistics
import sys
import time

from retinue import Client

url, repeats, message = sys.argv[1], int(sys.argv[2]), sys.stdin.read()
times: list[float] = []
with Client(url) as client:
    for _ in range(repeats):
        began = time.perf_counter()
        answer = client.run("lead", message).text
        times.append(time.perf_counter() - began)
print(statistics.median(times) * 1000, answer)
