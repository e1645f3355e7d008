"""The page of charts."""

from runnerd.reports.status_types import StatusReport
from runnerd.web.data.trends import PERIODS
from runnerd.web.data.view import View
from runnerd.web.pages.page import Page, Query, choice


def charts(view: View, status: StatusReport, query: Query) -> Page:
    chosen = choice(query, "period", PERIODS, "30d")
    trend = view.trends and view.trends.by_period[chosen]
    return Page("charts.html", {"trend": trend, "periods": list(PERIODS), "chosen": chosen})
