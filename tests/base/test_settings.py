"""Options as people type them."""

import argparse

import pytest

from shadow_core.base import settings
from shadow_core.base.errors import ShadowError
from shadow_core.base.settings import Options


def parse(*flags, errors=()):
    parser = argparse.ArgumentParser(exit_on_error=False)
    settings.add_flags(parser, errors)
    return Options.from_flags(parser.parse_args(flags))


def test_without_the_flag_there_is_no_shadow():
    assert parse() is None
    assert parse("--shadow-engine") == Options()


def test_typed_forms_are_made_clean(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    options = parse(
        *("--shadow-join", "--shadow-dir", "~/w/", "--shadow-kv", " SHARED"),
        *("--shadow-router", "router:30000/", "--shadow-router", " HTTPS://[::1]:1 ", "b:2"),
        *("--shadow-hang-timeout", "2.5s"),
    )
    routers = ["http://router:30000", "https://[::1]:1", "http://b:2"]
    assert options == Options("/home/me/w", "shared", True, routers, None, 2.5, quick_hangs=False)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--shadow-kv deferred", "--shadow-kv needs --shadow-engine"),
        ("--shadow-join", "needs --shadow-dir"),
        ("--shadow-engine --shadow-advertise a:1", "needs --shadow-router"),
        ("--shadow-engine --shadow-router a:1,b:2", "not one http"),
        ("--shadow-engine --shadow-router grpc://a:1", "not one http"),
        ("--shadow-engine --shadow-router a:99999", "not one http"),
        ("--shadow-engine --shadow-router http://me:hunter2@a", "SHADOW_ROUTER_API_KEY"),
        ("--shadow-engine --shadow-hold-timeout nan", "seconds"),
        ("--shadow-engine --shadow-hang-timeout 0.1", "at least 1 second"),
    ],
)
def test_a_bad_option_is_refused_by_name(flags, said):
    with pytest.raises((ShadowError, argparse.ArgumentError), match=said) as raised:
        parse(*flags.split())
    assert "hunter2" not in str(raised.value)


def test_a_broken_hook_matters_only_with_the_flag():
    errors = [ShadowError("the hook target x is missing")]
    assert parse(errors=errors) is None
    with pytest.raises(argparse.ArgumentError, match="x is missing"):
        parse("--shadow-engine", errors=errors)
