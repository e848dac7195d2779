"""The stages by which a reply leaves a site: guards on totals, then masks. It knows no transport."""
