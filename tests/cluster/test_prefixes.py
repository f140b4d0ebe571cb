import numpy as np
import pytest

from sidebranch.cluster.prefixes import PrefixKeys


@pytest.mark.parametrize("system_tokens", [0, 1000])
def test_a_group_gets_one_key_and_a_long_system_prompt_does_not_join_groups(system_tokens):
    random, keys = np.random.default_rng(0), PrefixKeys()
    system = random.integers(0, 1000, system_tokens)
    groups = []
    for _ in range(40):
        prompt = np.concatenate([system, random.integers(0, 1000, 100)])
        groups.append({keys.key_of(np.concatenate([prompt, random.integers(0, 1000, 50)])) for _ in range(8)})
    assert {len(group) for group in groups} == {1}
    assert len(set.union(*groups[20:])) == 20
