import time


def assert_linear(work, count):
    """Asserts that `work(10 * count)` takes under 40 times as long as `work(count)`. Quadratic work takes 100 times."""

    def seconds(size):
        start = time.process_time()
        work(size)
        return time.process_time() - start

    seconds(1)  # The first call compiles regexes.
    assert seconds(10 * count) < 40 * seconds(count)
