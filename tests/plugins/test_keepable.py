"""Which of vLLM's caches are kept, and the reason that is given for each of the others."""

from types import SimpleNamespace

import pytest

from shadow_plugins.vllm import keepable


def named(name, **fields):
    return type(name, (SimpleNamespace,), {})(**fields)


def old_group(kind, **fields):
    return SimpleNamespace(kv_cache_spec=named(f"{kind}Spec", **fields))


def new_group(kind, spec="Attention", **fields):
    """As in 0.35."""
    manager = SimpleNamespace(manager_cls=type(named(f"{kind}Manager")))
    specs = {"layer": named(f"{spec}Spec")}
    return SimpleNamespace(manager_config=manager, kv_cache_specs=specs, **fields)


def why_not(group, **options):
    cache = SimpleNamespace(**{"enable_prefix_caching": True} | options)
    config = SimpleNamespace(cache_config=cache, speculative_config=None)
    return keepable.why_not(config, [old_group("FullAttention"), group])


@pytest.mark.parametrize("group", [old_group, new_group])
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"use_replayssm": True}, "--use-replayssm"),
        ({"mamba_cache_mode": "all"}, "--mamba-cache-mode all"),
    ],
)
def test_recurrent_state_is_kept_only_where_steps_alone_write_it(group, options, said):
    assert said in why_not(group("Mamba"), **options)
    assert why_not(group("Mamba")) is None
    assert why_not(group("Mamba"), **options, enable_prefix_caching=False) is None
    assert why_not(group("SlidingWindow"), **options) is None


def test_a_latent_window_is_kept():
    assert why_not(old_group("SlidingWindowMLA")) is None
    assert why_not(new_group("SlidingWindow", "MLAAttention")) is None


@pytest.mark.parametrize(
    ("group", "said"),
    [
        (old_group("CircularBuffer"), "CircularBuffer"),
        (new_group("CircularBuffer"), "CircularBuffer"),
        (old_group("SlidingWindowMLA", prefix_cacheable=False), "rebuilds"),
        (new_group("SlidingWindow", prefix_cacheable=False), "rebuilds"),
    ],
)
def test_another_kind_of_cache_is_named(group, said):
    assert said in why_not(group)
