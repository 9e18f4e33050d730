"""Every metric, declared once. `catalog.collect` reads them for any output; `exposition.render` is the scrape."""
