import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from train_exporter.cluster.targets import parse_targets
from train_exporter.model.errors import CommandError


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["gpu-7"], "gpu-7:10520"),
        (["a:1,b:2", "c:3 d:4;e:5,", "a:1"], "a:1 b:2 c:3 d:4 e:5"),
        (["HTTP://GPU-7:9000/Metrics", "https://b/", "http://c:1/snapshot"], "gpu-7:9000 b:10520 c:1"),
        (["'a', \"b\"\r\n\u201cc\u201d"], "a:10520 b:10520 c:10520"),
        (["::1", "[fe80::1%eth0]:9", "http://[2001:DB8::1]"], "[::1]:10520 [fe80::1%eth0]:9 [2001:db8::1]:10520"),
        ([":9000", "9001", "0.0.0.0:9002"], "127.0.0.1:9000 127.0.0.1:9001 127.0.0.1:9002"),
        (["gpu-[08-10,15],login:1"], "gpu-08:10520 gpu-09:10520 gpu-10:10520 gpu-15:10520 login:1"),
        (["gpu-[9-10,", "12]:7"], "gpu-9:7 gpu-10:7 gpu-12:7"),
        (["r[1-2]n[1-2].lan:7"], "r1n1.lan:7 r1n2.lan:7 r2n1.lan:7 r2n2.lan:7"),
        (["gpu-7:[10520-10521]"], "gpu-7:10520 gpu-7:10521"),
        (["[a:1,", "b:2]"], "a:1 b:2"),
        (['["gpu-1"]'], "gpu-1:10520"),
        (["['10.0.0.1:7']"], "10.0.0.1:7"),
        (["[fe80::a]"], "[fe80::a]:10520"),
        (["['gpu-[1-2]', 'b']"], "gpu-1:10520 gpu-2:10520 b:10520"),
    ],
)
def test_targets_work_as_people_type_them(typed, meant):
    assert " ".join(map(str, parse_targets(typed))) == meant


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("", "the list of targets is empty"),
        ("gpu-7:99999", "port from 1 to 65535"),
        ("gpu-[01-16", "not a target"),
        ("gpu-[16-01]", "from low to high"),
        ("gpu-[1-999999999]", "more than 20,000 targets"),
        ("a[1-999]b[1-999]c[1-999]", "more than 20,000 targets"),
        ("gpu-1 10521", "with a colon"),
        ("a..b", "not a target"),
        ("ftp://a", "not a target"),
        ("me@gpu-7", "^a target takes no user name or password: write 'gpu-7' without"),
        ("me@gpu-[1-2,4]:7,b", r"write 'gpu-\[1-2,4\]:7' without"),
    ],
)
def test_a_wrong_target_is_refused_with_the_cause(typed, problem):
    with pytest.raises(CommandError, match=problem):
        parse_targets([typed])


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.text("a1:[]-,./%@ \u0663", max_size=10))
def test_what_is_accepted_reads_back_the_same(typed):
    try:
        spelt = [str(target) for target in parse_targets([typed])]
    except CommandError:
        return
    assert [str(target) for target in parse_targets(spelt)] == spelt


@pytest.mark.parametrize("password", ["hunter2", "hunter2/x", "hunter2,x", "hunter2[9-1]", "hunter2@x"])
def test_a_refusal_never_quotes_a_password(password):
    with pytest.raises(CommandError, match="no user name or password") as refusal:
        parse_targets([f"http://me:{password}@a"])
    assert "hunter2" not in str(refusal.value)
