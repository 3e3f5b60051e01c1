"""Calls /yourls-api.php of the node at CAROM_SERVER with the libraries yourls and pyourls3."""

import os
import unittest

import pyourls3
import yourls

SERVER_URL = os.environ["CAROM_SERVER"]
API_KEY = os.environ["CAROM_API_KEY"]


class YourlsClientTest(unittest.TestCase):
    def test_yourls(self) -> None:
        endpoint = f"{SERVER_URL}/yourls-api.php"
        client = yourls.YOURLSClient(endpoint, signature=API_KEY)
        url = "https://example.com/yourls?a=1&b=2"
        link = client.shorten(url, keyword="yourls", title="Größe")
        self.assertEqual((link.shorturl, link.url, link.title), (f"{SERVER_URL}/yourls", url, "Größe"))
        self.assertEqual(client.expand(link.shorturl), url)
        self.assertEqual(client.url_stats("yourls").date, link.date)
        links, totals = client.stats("last", limit=1)
        self.assertEqual(links[0].shorturl, link.shorturl)
        self.assertEqual(totals, client.db_stats())

        plain_link = client.shorten(url)
        with self.assertRaises(yourls.YOURLSURLExistsError) as context:
            client.shorten(url)
        self.assertEqual(context.exception.url.shorturl, plain_link.shorturl)
        self.assertRaises(yourls.YOURLSKeywordExistsError, client.shorten, url, keyword="yourls")
        self.assertRaises(yourls.YOURLSNoLoopError, client.shorten, link.shorturl)
        self.assertRaises(yourls.YOURLSNoURLError, client.shorten, "")
        self.assertRaises(yourls.YOURLSHTTPError, client.expand, "unknown")
        self.assertRaises(yourls.YOURLSHTTPError, yourls.YOURLSClient(endpoint, signature="x").db_stats)

    def test_pyourls3(self) -> None:
        client, errors = pyourls3.Yourls(SERVER_URL, key=API_KEY), pyourls3.exceptions
        url = "https://example.com/pyourls3"
        short_url = client.shorten(url)["shorturl"]
        self.assertEqual(client.expand(short_url), url)
        self.assertEqual(client.url_stats(short_url)["clicks"], 0)
        self.assertEqual(pyourls3.Yourls(SERVER_URL, user="ann", passwd=API_KEY).stats(), client.stats())

        self.assertRaises(errors.Pyourls3URLAlreadyExistsError, client.shorten, url)
        self.assertRaises(errors.Pyourls3APIError, client.shorten, url, keyword="a b")
        self.assertRaises(errors.Pyourls3APIError, client.expand, "unknown")
        self.assertRaises(errors.Pyourls3APIError, client.url_stats, "unknown")
        self.assertRaises(errors.Pyourls3APIError, pyourls3.Yourls, SERVER_URL, key="x")


if __name__ == "__main__":
    unittest.main(warnings="ignore")
