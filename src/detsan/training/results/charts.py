from detsan.pages.charts import Chart, Series, chart

__all__ = ["Chart", "Series", "chart"]
