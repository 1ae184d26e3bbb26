"""The parts of a URL that may be secret: its login and its query. No message shows them."""

import re

# In `github://org:repo@commit` and `git://path:ref@file`, what looks like a password is none.
_LOGIN = re.compile(r"\b(?!github:|git:)([a-z][a-z0-9+.-]*)://([^/]*)@", re.IGNORECASE)
_QUERY_IN_TEXT = re.compile(r"(https?://[^\s?]*)\?(?!\?)[^\s'\"]*", re.IGNORECASE)


def split_query(text: str) -> tuple[str, str]:
    """A web URL without its query, and the query with its question mark."""
    # The question marks of a V1 pattern start no query.
    match = re.fullmatch(r"(https?://.*?)((?<!\?)\?(?!\?).*)", text, re.IGNORECASE)
    return (match[1], match[2]) if match else (text, "")


def login_of(url: str) -> str:
    """The `user:password` in a URL, if it has one."""
    match = _LOGIN.search(url)
    return match[2] if match else ""


def shown(text: str) -> str:
    """A URL, or a message with URLs in it, without passwords."""

    def harmless(match: re.Match[str]) -> str:
        # On the web a user's name is often a token. Elsewhere it may name a container.
        user = "" if match[1].lower() in ("http", "https") else match[2].partition(":")[0]
        return f"{match[1]}://{user}@" if user else f"{match[1]}://"

    return _LOGIN.sub(harmless, text)


def scrubbed(message: str) -> str:
    """A client's own message, without the logins and the queries of the URLs in it."""
    return _QUERY_IN_TEXT.sub(r"\1", shown(message))


def with_secrets(path: str, given: str) -> str:
    """A path that we found from the `given` one, with that one's login and query put back."""
    if login := _LOGIN.search(given):
        path = path.replace(shown(login[0]), login[0], 1)
    web = re.search(r"(?:^|::)(https?://.*)", given, re.IGNORECASE)
    return path + (split_query(web[1])[1] if web else "")
