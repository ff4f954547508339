from devices import hlo


def test_launches_and_waits_are_counted():
    text = """
%body (p: s32[]) -> s32[] {
  %a = s32[] fusion(%p), kind=kLoop, calls=%fused
  ROOT %b = s32[] copy(%a)
}
%test (p: s32[]) -> pred[] {
  ROOT %c = pred[] fusion(%p), kind=kLoop, calls=%fused
}
ENTRY %main (p: s32[]) -> s32[] {
  %p = s32[] parameter(0)
  %k = s32[] while(%p), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %u = s32[] while(%k), condition=%test, body=%body
}
"""
    assert hlo.launches(text) == (3 * 2 + 1, 1)
