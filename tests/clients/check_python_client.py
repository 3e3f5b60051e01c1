"""Checks the generated Python client against the node at CAROM_SERVER.

Every operation of the OpenAPI document must have a module, and every GET operation is called, so a
new route is covered without a change here.
"""

import importlib
import inspect
import json
import os
from io import BytesIO
from pathlib import Path

from carom_client import AuthenticatedClient
from carom_client.api.domains import apply_redirects, put_domain_file
from carom_client.api.import_ import import_links
from carom_client.api.urls import create_links, get_link, get_qr_code
from carom_client.models import ApplyReport, Batch, BatchResults, DomainFileView, Fields, LinkView, Problem
from carom_client.types import File

HOST = "www.example.org"
# Any other required parameter gets a value that names no resource.
PARAMETER_VALUES = {"code": "py/batch", "host": HOST, "name": "admin", "url": f"https://{HOST}/old"}


def check_request_bodies(client: AuthenticatedClient) -> None:
    rows = [Fields(url="https://example.com/py", alias="py/batch"), Fields(url="no-scheme")]
    batch = create_links.sync(client=client, body=Batch(urls=rows))
    assert isinstance(batch, BatchResults), batch
    assert [type(result) for result in batch.results] == [LinkView, Problem]

    import_links.sync(client=client, body=File(BytesIO(b"code,url\npy-import,https://example.com/i\n")))
    link = get_link.sync("py-import", client=client)
    assert isinstance(link, LinkView) and link.url == "https://example.com/i", link

    report = apply_redirects.sync(HOST, client=client, body=File(BytesIO(b"/old /new 301\n")))
    assert isinstance(report, ApplyReport), report
    stored_file = put_domain_file.sync(HOST, "robots.txt", client=client, body=File(BytesIO(b"#\n")))
    assert isinstance(stored_file, DomainFileView), stored_file
    assert stored_file.content_type.startswith("text/plain"), stored_file

    qr_code = get_qr_code.sync("py/batch", client=client)
    assert isinstance(qr_code, File) and b"<svg" in qr_code.payload.read(), qr_code


def check_operations(client: AuthenticatedClient) -> None:
    module_names = {
        path.stem.replace("_", ""): ".".join(path.with_suffix("").parts)
        for path in Path("carom_client/api").glob("*/*.py")
    }
    for operations in json.loads(Path("openapi.json").read_text())["paths"].values():
        for method, operation in operations.items():
            operation_id = operation["operationId"]
            send_request = importlib.import_module(module_names[operation_id.lower()]).sync_detailed
            parameters = inspect.signature(send_request).parameters
            assert ("body" in parameters) == ("requestBody" in operation), operation_id
            if method == "get":
                arguments = {
                    name: PARAMETER_VALUES.get(name, "1")
                    for name, parameter in parameters.items()
                    if parameter.default is parameter.empty and name != "client"
                }
                response = send_request(client=client, **arguments)
                assert response.status_code < 500 and response.parsed is not None, (operation_id, response)


if __name__ == "__main__":
    with AuthenticatedClient(
        os.environ["CAROM_SERVER"], os.environ["CAROM_API_KEY"], raise_on_unexpected_status=True
    ) as api_client:
        check_request_bodies(api_client)
        check_operations(api_client)
