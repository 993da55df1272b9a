def page_count(items, per_page):
    return items // per_page


def page(items, number, per_page):
    """Pages are numbered from 1."""
    return items[(number - 1) * per_page : number * per_page]
