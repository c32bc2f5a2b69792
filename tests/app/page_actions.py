"""What a user does on the page, as functions of a Playwright page."""

import io
import itertools

import openpyxl
from playwright.sync_api import expect

FILE_COUNTER = itertools.count()


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def open_tab(page, screen):
    page.get_by_role("tab", name=screen).click()


def upload_file(page, button, name, content):
    with page.expect_file_chooser() as chooser:
        click_button(page, button)
    chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


def wait_until_open(page, name):
    """Wait until the file `name` is open, discarding unsaved changes from an earlier test."""
    title, discard = page.locator(".file").get_by_text(name), page.get_by_role("button", name="Discard", exact=True)
    title.or_(discard).first.wait_for()
    if discard.is_visible():
        discard.click()
    title.wait_for()
    expect(page.locator(".q-dialog")).to_have_count(0)


def open_file(page, content, name="shop", suffix=".csv"):
    name = f"{name}{next(FILE_COUNTER)}{suffix}"
    upload_file(page, "Open", name, content)
    wait_until_open(page, name)
    return name


def download_file(page, button="Download"):
    with page.expect_download() as download_info:
        click_button(page, button)
    return download_info.value.suggested_filename, download_info.value.path().read_bytes()


def type_keys(page, keys):
    for index, part in enumerate(keys.split("\t")):
        if index:
            page.keyboard.press("Tab")
        page.keyboard.type(part)


def get_field(page, name):
    return page.get_by_role("textbox", name=name, exact=True)


def get_cell(page, row, column):
    return page.locator(f'.ag-row[row-index="{row}"] .ag-cell[col-id="{column}"]')


def paste_text(page, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.keyboard.press("ControlOrMeta+v")


def choose_option(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()
    expect(page.get_by_role("option")).to_have_count(0)


def open_grid(page, content):
    """Open the sales table `content` on the Fill screen, and wait for its four proposals."""
    name = open_file(page, content)
    open_tab(page, "Fill")
    expect(page.locator(".ag-cell.proposed")).to_have_count(4)
    return name


def type_in_cell(page, row, column, text):
    get_cell(page, row, column).click()
    page.keyboard.type(text)


def build_workbook(**rows_by_sheet):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(content)
    return content.getvalue()
