"""The single-row screens of `itp app` in headless Chromium."""

from playwright.sync_api import expect

from tests.app.page_actions import (
    choose_option,
    click_button,
    get_field,
    open_file,
    open_tab,
    type_keys,
    upload_file,
)


def test_warning_stays_on_the_wrong_price_and_the_keyboard_repairs_it(page, shop_bytes):
    open_file(page, shop_bytes())
    expect(get_field(page, "order")).to_be_focused()
    warning = page.locator(".field-warning")
    type_keys(page, "\t5/6/2025\tNantex\t")
    expect(warning).to_contain_text("Use Nantes")
    page.keyboard.press("Alt+Enter")
    expect(get_field(page, "city")).to_have_value("Nantes")
    type_keys(page, "\tm\t72,5\t2\t\t")
    expect(get_field(page, "total")).not_to_have_value("")
    expect(warning).to_contain_text("Check price")
    with page.expect_request(
        lambda request: "/warnings" in request.url and "total" in request.post_data_json["sources"]
    ) as sent:
        page.reload()
    sources = sent.value.post_data_json["sources"]
    assert (list(sources), "price" in sources["total"]) == (["order", "region", "total"], True)
    expect(warning).to_contain_text("Check price")
    page.keyboard.press("Alt+Enter")
    expect(get_field(page, "price")).to_have_value("7,25")
    expect(get_field(page, "returned")).to_be_focused()
    expect(warning).to_have_count(0)


def test_recovered_column_appears_on_every_screen(page, app_server, clean_rows):
    lines = "".join(f"{row[2]},{row[4]},{row[6]}\n" for row in clean_rows[:60])
    open_file(page, f"city,product,quantity\n{lines}".encode())
    open_tab(page, "Fill")
    upload_file(page, "Recover a lost column", "old.itp", app_server.model_path.read_bytes())
    expect(page.locator(".ag-cell.proposed", has_text="North").first).to_be_visible()
    expect(page.locator(".progress")).to_be_hidden()
    click_button(page, "Accept region")
    expect(page.locator(".ag-cell.changed").first).to_be_visible()
    open_tab(page, "Columns")
    expect(page.locator(".columns .item", has_text="region")).to_contain_text("Recovered column")
    open_tab(page, "Predictability")
    expect(page.locator(".recovered")).to_contain_text("region")
    open_tab(page, "Classify")
    choose_option(page, "Label", "region")
    click_button(page, "Learn to classify")
    expect(page.locator(".probabilities")).to_contain_text("Table model: on held-out rows")
    page.get_by_label("quantity").fill("99999")
    expect(page.locator(".case")).to_contain_text("Far outside the learned range, 1 to 12.")
