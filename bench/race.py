"""Times a reward beside its peers, under pytest-benchmark.

Every contestant runs once in each round, so that a noisy machine slows them alike. A ratio is the median over the
rounds, against the peer with the best median time.
"""

from collections import defaultdict
from statistics import median

from sidebranch.benchmark.race import seconds, speed_up


class Race:
    def __init__(self, benchmark, report, rounds):
        self._benchmark, self.report, self._rounds = benchmark, report, rounds
        self._seconds = defaultdict(list)

    def run(self, reward, job, peers, rounds=None):
        """The reward's caches are cold in every round."""

        def run_peers():
            for way, run in peers.items():
                self._seconds[way].append(seconds(run))
            reward.clear_cache()

        self._benchmark.pedantic(
            lambda: reward.score(job.prompts, job.responses, columns=job.columns),
            setup=run_peers,
            rounds=rounds or self._rounds,
        )
        self._benchmark.extra_info.update(peer_seconds=self._seconds)

    @property
    def seconds(self):
        return self._benchmark.stats.stats.median

    def over(self, ways):
        """The best of these peers, and our speed-up over it."""
        best = min(ways, key=lambda way: median(self._seconds[way]))
        return best, speed_up(self._benchmark.stats.stats.data, self._seconds[best])

    def judge(self, *groups):
        """Each group is the names of some peers, and the least speed-up wanted over the best of them, or None."""
        ours, missed = self._benchmark.stats.stats.data, []
        times = {"sidebranch": ours, **self._seconds}
        self.report("    " + "; ".join(f"{way} {median(own):.3g} s" for way, own in times.items()))
        for ways, target in groups:
            best, figures = self.over(ways)
            ratio, low, high = figures.values()
            self.report(f"    {ratio:.2f}x ({low:.2f} to {high:.2f}) {best}; target {target or 'none'}")
            missed += [best] if target and ratio < target else []
        assert not missed
