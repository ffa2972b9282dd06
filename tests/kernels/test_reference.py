"""What only the reference backend has: the strips that it cuts large problems into."""

from tests.support.cases import CORE, each


@each([*CORE, "static_fp8_token", "static_fp8_channel"])
def test_strips_join_up(monkeypatch, case):
    monkeypatch.setattr("qgemm._core.sizes.STRIP_ELEMENTS", 50 * 272)
    case.verify(case.build((300, 200, 272), "cpu"))
