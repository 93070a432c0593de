def render_page(*a: object) -> str:
    raise NotImplementedError
