"""The plan of the method for usage."""

from collections.abc import Sequence
from datetime import date
from typing import Literal, TypeAlias

from retinue.client.options import enum_name
from retinue.client.steps import Call, Pages, Plan
from retinue.v1.usage_pb2 import GetUsageRequest, GetUsageResponse, UsageDimension, UsageOrder, UsageRow
from retinue.values import to_day

DimensionWord: TypeAlias = Literal["tenant", "principal", "user", "agent", "model", "day", "month"]


def usage(
    *,
    group_by: DimensionWord | Sequence[DimensionWord] = (),
    order: Literal["cost", "tokens"] | None = None,
    first_day: date | None = None,
    last_day: date | None = None,
    tenant: str = "",
    principal: str = "",
    user: str = "",
    agent: str = "",
    model: str = "",
    page_size: int = 1000,
) -> Plan[GetUsageResponse]:
    """Adds up the model calls that match every filter: the caller's own or, with the `inspect` scope, the tenant's.

    Returns their `total`, and in `rows` every group, sorted by `group_by` or with the most of `order` first.
    Days are in UTC, and both bounds count.
    """
    words = [group_by] if isinstance(group_by, str) else group_by
    request = GetUsageRequest(
        group_by=[UsageDimension.Value(enum_name("USAGE_DIMENSION", word)) for word in words],
        order=UsageOrder.Value(enum_name("USAGE_ORDER", order)),
        first_day="" if first_day is None else to_day(first_day),
        last_day="" if last_day is None else to_day(last_day),
        tenant=tenant,
        principal=principal,
        user=user,
        agent=agent,
        model=model,
        page_size=page_size,
    )
    # Only the first page has the total.
    first: GetUsageResponse = yield Call("GetUsage", request)
    rows = list(first.rows)
    if first.next_page_token:
        request.page_token = first.next_page_token
        rows += yield from Pages[UsageRow]("GetUsage", request, "rows").all()
    return GetUsageResponse(rows=rows, total=first.total)
