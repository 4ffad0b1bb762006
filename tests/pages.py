"""Reading a page as a browser's parser would."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.append(dict(attributes))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def having(self, name):
        """The attributes of each element of a class."""
        return [x for x in self.attributes if name in x.get("class", "").split()]

    @property
    def self_contained(self):
        return not any({"src", "href"} & attributes.keys() for attributes in self.attributes)
