"""`itp app` in headless Chromium. The tests share one server and one page, and each opens its own file."""

import csv
import io
import random
import re

import openpyxl
from playwright.sync_api import expect

from tests.app.page_actions import (
    build_workbook,
    choose_option,
    click_button,
    download_file,
    get_cell,
    get_field,
    open_file,
    open_grid,
    open_tab,
    paste_text,
    type_in_cell,
    type_keys,
    upload_file,
    wait_until_open,
)

XSS_PAYLOAD = "</script><img src=x onerror=window.ran=1>`${window.ran=1}`{{1+1}}"


def test_keyboard_row_entry_survives_reload(page, shop_bytes):
    open_file(page, shop_bytes())
    expect(get_field(page, "order")).to_be_focused()
    type_keys(page, "SO-2000\t5/6/2025\tli")
    expect(get_field(page, "city")).to_have_attribute("aria-description", "lle")
    expect(get_field(page, "region")).to_have_attribute("aria-description", "North")
    expect(get_field(page, "region")).to_have_value("")
    type_keys(page, "\t\tm\t\t2\t145\tn")
    expect(page.get_by_role("alert").filter(has_text="Check total")).to_contain_text("Use 14,50")

    page.reload()
    expect(get_field(page, "returned")).to_be_focused()
    expect(get_field(page, "returned")).to_have_value("n")
    expect(get_field(page, "price")).to_have_value("7,25")
    page.keyboard.press("Shift+Tab")
    type_keys(page, "14,5\tn\t")
    expect(get_field(page, "reason")).to_have_attribute("aria-description", "leave empty")
    type_keys(page, "\t\n")
    expect(page.locator(".added")).to_contain_text("1 row added")
    expect(get_field(page, "order")).to_be_focused()
    assert download_file(page)[1] == shop_bytes(appended_lines=["SO-2000;05/06/2025;Lille;North;Mug;7,25;2;14,50;no;"])


def test_added_row_is_continued_in_the_next_row(page, shop_bytes):
    open_file(page, shop_bytes())
    expect(get_field(page, "order")).to_have_attribute("aria-description", "SO-1240")
    type_keys(page, "\t5/6/2025\tBrest\n")
    page.keyboard.press("Control+Enter")
    expect(get_field(page, "order")).to_have_attribute("aria-description", "SO-1241")
    type_keys(page, "\t6/6/2025\tbr")
    expect(get_field(page, "order")).to_have_value("SO-1241")
    expect(get_field(page, "city")).to_have_attribute("aria-description", "est")
    click_button(page, "Clear")
    click_button(page, "Remove new row 1")
    expect(get_field(page, "order")).to_have_attribute("aria-description", "SO-1240")


def test_keystrokes_are_buffered_while_response_is_pending(page, shop_bytes):
    open_file(page, shop_bytes())
    expect(page.locator(".entry")).to_have_attribute("aria-busy", "false")
    pending_routes = []
    page.route("**/api/suggestions", lambda route: pending_routes.append(route))
    type_keys(page, "SO-2001\t13/01/2025\tnant\t\tdesk\t\t1\t\tn\t\t\nSO-2002\t\tly\t\tdes")
    page.keyboard.press("ArrowDown")
    type_keys(page, "\t\t3\t\ty\tl")
    page.keyboard.press("Control+Enter")
    type_keys(page, "SO-2")
    assert len(pending_routes) == 1
    pending_routes[0].continue_()
    page.unroute("**/api/suggestions")
    expect(page.locator(".added")).to_contain_text("2 rows added")
    expect(get_field(page, "order")).to_have_value("SO-2")
    appended_lines = [
        "SO-2001;13/01/2025;Nantes;West;Desk;249,00;1;249,00;no;",
        "SO-2002;;Lyon;East;Desk;249,00;3;747,00;yes;late",
    ]
    assert download_file(page)[1] == shop_bytes(appended_lines=appended_lines)


def test_fill_review_undo_and_download(page, shop_bytes):
    name = open_grid(page, shop_bytes())
    get_cell(page, 8, 7).click()
    expect(page.locator(".details")).to_contain_text("total is predicted to be")
    page.keyboard.press("Space")
    expect(page.locator(".ag-cell.changed")).to_have_count(1)
    click_button(page, "Accept region")
    expect(page.locator(".ag-cell.changed")).to_have_count(3)
    click_button(page, "Accept all")
    expect(page.locator(".ag-cell.changed")).to_have_count(4)
    click_button(page, "Undo")
    expect(page.locator(".ag-cell.proposed")).to_have_count(1)

    open_tab(page, "Review")
    city, total = get_field(page, "Repair of city, line 23"), get_field(page, "Repair of total, line 33")
    expect(city).to_have_value("Nantes")
    city.press("Enter")
    expect(city).to_have_count(0)
    total.press("Escape")
    expect(total).to_have_count(0)
    page.reload()
    open_tab(page, "Changes")
    expect(page.locator(".changes .item")).to_have_count(5)

    upload_file(page, "Open", "other.csv", shop_bytes())
    expect(page.locator(".dialog")).to_contain_text("discards 4 changes")
    click_button(page, "Keep working")
    edited = name.replace(".csv", ".edited.csv")
    assert download_file(page) == (edited, shop_bytes(restored_cells=[(8, 7), (3, 3), (5, 3), (20, 2)]))
    assert (
        download_file(page, "Download this list")[1].decode().splitlines()[-1] == "line 23,city,Nanttes,Nantes,repaired"
    )


def test_edits_in_filtered_grid_apply_to_correct_rows(page, shop_bytes, clean_rows):
    open_grid(page, shop_bytes())
    click_button(page, "With proposals")
    expect(page.locator(".ag-row .row-name")).to_have_count(4)
    get_cell(page, 0, 3).click()
    for changed_count, row in enumerate((3, 5), 1):  # type the proposed values
        page.keyboard.type(f"{clean_rows[row][3]}\n")
        expect(page.locator(".ag-cell.changed")).to_have_count(changed_count)
    get_cell(page, 2, 7).click()
    page.keyboard.press("Delete")
    expect(get_cell(page, 2, 7)).to_have_text("?")
    assert download_file(page)[1] == shop_bytes(restored_cells=[(3, 3), (5, 3)])
    expect(page.get_by_text("Not in the download: 1 proposal")).to_be_visible()


def test_edited_repair_persists_when_another_finding_is_dismissed(page, shop_bytes):
    open_file(page, shop_bytes())
    open_tab(page, "Review")
    city, total = get_field(page, "Repair of city, line 23"), get_field(page, "Repair of total, line 33")
    city.fill("Nancy")
    total.press("Escape")
    expect(total).to_have_count(0)
    page.locator(".findings .item", has=city).get_by_role("button", name="Accept").dblclick(delay=200)
    expect(city).to_have_count(0)
    assert download_file(page)[1] == shop_bytes().replace(b"Nanttes", b"Nancy")


def test_pasted_row_populates_fields_without_truncation(page, shop_bytes):
    open_file(page, shop_bytes())
    expect(get_field(page, "order")).to_be_focused()
    for text, message in (("a\tb\r\nc\td\r\n", "one row at a time"), ("x\t" * 10 + "y", "11 cells do not fit")):
        paste_text(page, text)
        expect(page.locator(".entry .error")).to_contain_text(message)
    paste_text(page, '\t1/2/2025\tLyon\t\t"Mug ""XL"""\t7,25\t2\t14,5\tno\t\r\n')
    page.keyboard.press("Enter")
    expect(page.locator(".added")).to_contain_text("1 row added")
    assert download_file(page)[1] == shop_bytes(appended_lines=[';01/02/2025;Lyon;;"Mug ""XL""";7,25;2;14,50;no;'])


def test_absent_column_is_recovered_from_saved_model(page, app_server):
    open_file(page, b"city,visits\nLille,1\nNantes,2\n")
    open_tab(page, "Fill")
    upload_file(page, "Recover a lost column", "old.itp", app_server.model_path.read_bytes())
    click_button(page, "Accept region")
    expect(page.locator(".ag-cell.changed")).to_have_count(2)
    assert download_file(page)[1] == b"city,region,visits\nLille,North,1\nNantes,West,2\n"


def test_large_table_sends_only_visible_rows(page):
    open_file(page, b"n,word\n" + "".join(f"{n},w{n % 997}\n" for n in range(60_000)).encode())
    with page.expect_response("**/api/rows") as response_info:
        open_tab(page, "Fill")
    assert len(response_info.value.json()["rows"]) <= 200
    # Until the first response is rendered, the grid holds one placeholder row, which is also its last row.
    expect(page.get_by_text("60,000 rows", exact=True)).to_be_visible()
    expect(get_cell(page, 1, 0)).to_have_text("1")
    get_cell(page, 0, 0).click()
    expect(get_cell(page, 0, 0)).to_be_focused()
    page.keyboard.press("Control+ArrowDown")
    expect(get_cell(page, 59_999, 0)).to_have_text("59999")
    page.get_by_label("word Filter Input").fill("=w996")
    expect(page.get_by_text("60 rows", exact=True)).to_be_visible()
    page.locator(".ag-header-cell-text", has_text="n").last.click()
    expect(get_cell(page, 0, 0)).to_have_text("996")
    get_cell(page, 0, 0).click()
    page.keyboard.type("7\n8")
    expect(get_cell(page, 0, 0)).not_to_have_text("996")
    page.keyboard.type("9\n")
    expect(page.locator(".ag-cell.changed")).to_have_text(["7", "89"])


def test_markup_in_cells_is_escaped_on_every_screen(page):
    levels = [XSS_PAYLOAD, "=1+1", "<script>window.ran=1</script>"]
    rows = [f"{levels[n % 3]},{levels[(n + 1) % 3]},{n % 7}" for n in range(90)]
    rows[0], rows[1] = f"{XSS_PAYLOAD},?,0", f"=1+1,{levels[2]},{XSS_PAYLOAD}"
    content = "\n".join([f"{XSS_PAYLOAD},:window.ran=1,<b>n</b>", *rows, ""]).encode()
    open_file(page, content, "<img src=x onerror=window.ran=1>")
    expect(page.locator(".columns")).to_contain_text(XSS_PAYLOAD)
    click_button(page, "Learn the table")
    expect(page.locator(".scores")).to_contain_text(XSS_PAYLOAD)
    expect(page.locator(".rules")).to_contain_text(XSS_PAYLOAD)
    open_tab(page, "New row")
    expect(page.locator(".choices")).to_contain_text("<script>")
    page.reload()
    expect(get_field(page, XSS_PAYLOAD)).to_be_focused()
    open_tab(page, "Review")
    expect(page.locator(".findings")).to_contain_text("<img")
    open_tab(page, "Fill")
    expect(get_cell(page, 2, 0)).to_have_text(levels[2])
    expect(page.locator(".ag-cell.proposed")).to_have_text("=1+1")
    get_cell(page, 2, 0).click()
    page.keyboard.type("=cmd|x!A1\n")
    expect(page.locator(".ag-cell.changed")).to_have_count(1)
    page.keyboard.press("Control+z")
    expect(page.locator(".q-notification").filter(has_text="Undid")).to_contain_text(XSS_PAYLOAD)
    get_cell(page, 2, 0).click()
    page.keyboard.type("=2+2\n")
    expect(page.locator(".ag-cell.changed")).to_have_text("=2+2")
    open_tab(page, "Classify")
    click_button(page, "Learn to classify")
    expect(page.locator(".legend")).to_contain_text("<img")
    open_tab(page, "Changes")
    expect(page.locator(".changes")).to_contain_text(levels[2])
    assert page.evaluate("[window.ran, document.querySelectorAll('img').length]") == [None, 0]
    assert download_file(page)[1] == content.replace(f"\n{levels[2]},".encode(), b"\n'=2+2,", 1)


def test_dropped_file_with_ambiguous_dates_prompts_for_order(page):
    drop_script = """text => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([text], "days.csv"));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(drop_script, "day,n\n01/02/2024,1\n02/01/2024,2\n")
    click_button(page, "Month first: 01/31/2025")
    wait_until_open(page, "days.csv")
    expect(page.locator(".columns")).to_contain_text("01/02/2024 to 02/01/2024")
    upload_file(page, "Open", "nothing.csv", b"\n")
    expect(page.locator(".dialog")).to_contain_text("Cannot read nothing.csv: it is empty.")
    click_button(page, "Cancel")


def test_sheet_selection_kind_override_and_fit_cancellation(page):
    rows = [[n % 50, n * n % 101] for n in range(3000)]
    open_file(page, build_workbook(First=[["a", "b"], *rows], Second=[["size", "weight"], *rows]), "book", ".xlsx")
    page.get_by_label("Sheet").click()
    page.get_by_role("option", name="Second").click()
    page.get_by_label("Kind of size").click()
    page.get_by_role("option", name="Category", exact=True).click()
    expect(page.locator(".columns")).to_contain_text("and 47 more")
    page.get_by_label("Effort").click()
    page.get_by_role("option", name="Best").click()
    click_button(page, "Learn the table")
    page.locator(".progress").get_by_role("button", name="Cancel").click()
    expect(page.locator(".progress")).to_be_hidden()
    page.get_by_label("Effort").click()
    page.get_by_role("option", name="Quick").click()
    open_tab(page, "New row")
    expect(page.get_by_text("First, itp has to learn this table")).to_be_visible()


def test_open_editor_is_committed_before_any_click(page, shop_bytes):
    open_grid(page, shop_bytes())
    type_in_cell(page, 0, 0, "A-1")
    expected = shop_bytes().replace(b"SO-1000", b"A-1")
    assert download_file(page)[1] == expected
    type_in_cell(page, 1, 0, "A-2")
    click_button(page, "Undo")
    expect(page.get_by_text("Undid the edit of order, line 4")).to_be_visible()
    type_in_cell(page, 2, 0, "A-3")
    open_tab(page, "Changes")
    expect(page.locator(".changes .chip")).to_have_text(["A-1", "A-3"])


def test_background_results_keep_the_open_editor_and_the_filter(page, app_server):
    rows = [("E", "Lyon", n) if n % 2 else ("W", "Brest", n) for n in range(40)]
    content = "town,n\n" + "".join(f"{town},{n}\n" for _, town, n in rows)
    reference = "zone,town\n" + "".join(f"{zone},{town}\n" for zone, town, _ in rows)
    open_file(page, content.encode())
    open_tab(page, "Fill")
    page.get_by_label("town Filter Input").fill("lyon")
    expect(page.get_by_text("20 rows", exact=True)).to_be_visible()
    type_in_cell(page, 1, 1, "1")
    with page.context.new_page() as second_page:  # starts the tasks without moving the focus of `page`
        second_page.goto(app_server.url)
        click_button(second_page, "Learn the table")
        expect(page.get_by_text("Nothing to fill")).to_be_visible()
        page.keyboard.type("2")
        upload_file(second_page, "Recover a lost column", "old.csv", reference.encode())
        expect(get_cell(page, 1, 2)).to_have_text("E")
    page.keyboard.type("3\n")
    expect(page.locator(".ag-cell.changed")).to_have_text("123")
    expect(page.get_by_label("town Filter Input")).to_have_value("lyon")
    assert download_file(page)[1].decode() == content.replace("Lyon,3\n", "Lyon,123\n")


def test_new_model_keeps_unconfirmed_text_on_other_screens(page, app_server, shop_bytes):
    open_file(page, shop_bytes())
    with page.context.new_page() as second_page:
        second_page.goto(app_server.url)

        def replace_model():  # also switches to New row, as a finished fit switches to Predictability
            upload_file(second_page, "Open", "shop.itp", app_server.model_path.read_bytes())
            expect(get_field(second_page, "order")).to_be_visible()

        open_tab(page, "Review")
        get_field(page, "Repair of city, line 23").fill("Nan")
        expect(get_field(second_page, "Repair of city, line 23")).to_be_visible()
        replace_model()
        page.keyboard.type("cy\n")
        expect(get_field(page, "order")).to_be_visible()
        open_tab(page, "Columns")
        get_field(page, "Codes for unknown in quantity").fill("1")
        expect(second_page.locator(".columns")).to_be_visible()
        replace_model()
    page.keyboard.type("2\n")
    expect(page.get_by_text("First, itp has to learn this table")).to_be_visible()
    open_tab(page, "Columns")
    expect(get_field(page, "Codes for unknown in quantity")).to_have_value("12")
    assert download_file(page)[1] == shop_bytes().replace(b"Nanttes", b"Nancy")


def test_composed_character_starts_a_cell_edit(page, shop_bytes):
    open_grid(page, shop_bytes())
    devtools = page.context.new_cdp_session(page)  # Playwright's keyboard has only the US layout
    get_cell(page, 0, 2).click()
    devtools.send("Input.dispatchKeyEvent", {"type": "keyDown", "key": "Ø", "text": "Ø", "modifiers": 1})  # Alt
    page.keyboard.type("rsta\n")
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Dead"})
    page.keyboard.insert_text("É")
    page.keyboard.type("vry\n")
    expect(page.locator(".ag-cell.changed")).to_have_text(["Ørsta", "Évry"])


def test_skip_restores_the_value_and_a_new_mark_is_predicted_again(page, shop_bytes, clean_rows):
    open_grid(page, shop_bytes())
    for row, column, text in ((0, 3, clean_rows[0][3]), (8, 7, "?")) * 2:
        type_in_cell(page, row, column, "?\n")
        expect(get_cell(page, row, column)).to_have_class(re.compile("proposed"))
        get_cell(page, row, column).click()
        page.keyboard.press("Delete")
        expect(get_cell(page, row, column)).to_have_text(text)
        expect(get_cell(page, row, column)).not_to_have_class(re.compile("proposed"))
    assert download_file(page)[1] == shop_bytes()


def test_filter_limits_accept_and_survives_undo(page, shop_bytes):
    open_grid(page, shop_bytes())
    page.get_by_label("order Filter Input").press_sequentially("SO-1003")
    expect(page.locator(".proposals")).to_contain_text("3 more in rows that the filter hides")
    expect(page.get_by_role("button", name="Accept total")).to_be_disabled()
    click_button(page, "Accept these 1")
    expect(page.locator(".ag-cell.changed")).to_have_count(1)
    assert download_file(page)[1] == shop_bytes(restored_cells=[(3, 3)])
    get_cell(page, 0, 0).click()
    page.keyboard.press("Control+z")
    expect(page.locator(".ag-cell.proposed")).to_have_count(1)
    page.keyboard.press("Enter")
    for _ in range(3):  # more than the editor has to undo
        page.keyboard.press("Control+z")
    page.keyboard.press("Control+a")
    page.keyboard.type("A-3\n")
    expect(page.get_by_label("order Filter Input")).to_have_value("SO-1003")
    assert download_file(page)[1] == shop_bytes().replace(b"SO-1003", b"A-3")


def test_proposals_are_sorted_and_accepted_by_confidence(page, shop_bytes):
    open_grid(page, shop_bytes())
    type_in_cell(page, 1, 1, "?\n")  # the day is unpredictable
    expect(page.locator(".ag-cell.proposed")).to_have_count(5)
    page.locator(".ag-header-cell-text", has_text="Sure").click()
    expect(get_cell(page, 4, 0)).to_have_text("SO-1001")
    page.get_by_label("At least").fill("50")
    click_button(page, "Accept 4")
    expect(page.locator(".ag-cell.proposed")).to_have_count(1)
    expect(get_cell(page, 4, 1)).to_have_class(re.compile("proposed"))


def test_pasted_rows_overwrite_or_extend_the_table_in_one_step(page, shop_bytes):
    open_grid(page, shop_bytes())
    get_cell(page, 0, 0).click()
    paste_text(page, "A-1\tsoon\r\n")
    expect(page.get_by_text("Nothing was pasted. In pasted row 1, column day")).to_be_visible()
    paste_text(page, 'A-1\r\n"A ""2"""\r\n')
    expect(page.locator(".ag-cell.changed")).to_have_text(["A-1", 'A "2"'])
    page.keyboard.press("Control+z")
    click_button(page, "Add rows")
    get_field(page, "Pasted rows").fill("B-1\t1/2/2025\tŁódź\nB-2\t\tLyon\t\t\t7.5\n")
    click_button(page, "Add")
    expect(page.locator(".q-dialog")).to_have_count(0)
    expected = shop_bytes().decode("cp1252") + "B-1;01/02/2025;Łódź;;;;;;;\r\nB-2;;Lyon;;;7,50;;;;\r\n"
    assert download_file(page)[1] == expected.encode("utf-8-sig")
    expect(page.get_by_text("The download is encoded in UTF-8")).to_be_visible()


def test_review_by_keyboard_keeps_focus_and_forgets_typed_text(page, shop_bytes):
    open_file(page, shop_bytes())
    open_tab(page, "Review")
    items, city = page.locator(".findings .item:not(.head)"), get_field(page, "Repair of city, line 23")
    expect(city).to_have_value("Nantes")
    item_count, accept_sure = items.count(), page.get_by_role("button", name="sure repair")
    items.first.get_by_role("button", name="Dismiss").press("Enter")
    expect(items).to_have_count(item_count - 1)
    expect(items.first.get_by_role("button", name="Dismiss")).to_be_focused()
    page.keyboard.press("Control+z")
    expect(items).to_have_count(item_count)

    city.fill("Nancy")
    expect(items.filter(has=city)).to_contain_text("typed by you")
    city.press("Enter")
    expect(city).to_have_count(0)
    expect(items.locator("input:focus")).to_have_count(1)
    page.keyboard.press("Control+z")
    expect(city).to_have_value("Nantes")
    expect(city).to_be_focused()

    total = get_field(page, "Repair of total, line 33")
    total.press("End")
    total.press("1")
    expect(accept_sure).to_be_hidden()
    total.press("Backspace")
    expect(accept_sure).to_be_visible()
    page.set_viewport_size({"width": 390, "height": 800})
    for element in (items.first.locator(".reason"), items.first.get_by_role("button", name="Dismiss")):
        expect(element).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 1366, "height": 768})
    accept_sure.click()
    assert b"9999,00" not in download_file(page)[1]


def test_review_accepts_by_cause(page, shop_bytes):
    open_file(page, shop_bytes().replace(b"city;region", b"region;city"))
    open_tab(page, "Review")
    expect(page.locator(".causes")).to_contain_text("Columns")
    click_button(page, "Repair all its cells")
    expect(page.locator(".causes")).to_be_hidden()
    open_file(page, shop_bytes())
    open_tab(page, "Review")
    click_button(page, "Typo: 1")
    expect(page.locator(".findings input")).to_have_count(1)
    page.get_by_role("button", name=re.compile("Accept 1 .*repair")).click()
    assert download_file(page)[1] == shop_bytes(restored_cells=[(20, 2)])


def test_each_tab_keeps_its_own_half_typed_row(page, shop_bytes, app_server):
    open_file(page, shop_bytes())
    get_field(page, "order").fill("first")
    with page.context.new_page() as second_page:
        second_page.goto(app_server.url)
        expect(get_field(second_page, "order")).to_have_value("")
        get_field(second_page, "order").fill("second")
        page.reload()
        expect(get_field(page, "order")).to_have_value("first")
        upload_file(second_page, "Open", "other.csv", shop_bytes())
        expect(second_page.locator(".dialog")).to_contain_text("discards 2 half-typed rows")


def test_each_sheet_keeps_its_work_and_recovers_from_its_namesake(page):
    shops = [["town", "zone", "n"], *([["Lyon", "E", n % 9], ["Brest", "W", n % 9]][n % 2] for n in range(40))]
    costs = [["item", "cost"], ["tea", 2], ["rice", 3], ["salt", 4], ["Total", "=SUM(B2:B4)"]]
    open_file(page, build_workbook(Costs=costs, Shops=[[row[0], row[2]] for row in shops], Notes=[]), "book", ".xlsx")
    choose_option(page, "Sheet", "Shops")
    get_field(page, "Codes for unknown in n").fill("7")
    page.keyboard.press("Enter")
    expect(page.locator(".columns")).to_contain_text("4 unknown")
    open_tab(page, "Fill")
    upload_file(page, "Recover a lost column", "old.xlsx", build_workbook(Other=[["town", "x"]], shops=shops))
    expect(page.get_by_role("tab", name="Fill")).to_contain_text("40")
    open_tab(page, "Columns")
    choose_option(page, "Sheet", "Costs")
    open_tab(page, "Fill")
    upload_file(page, "Recover a lost column", "old.xlsx", build_workbook(A=shops, B=shops))
    expect(page.locator(".dialog")).to_contain_text("Which sheet of old.xlsx")
    click_button(page, "Cancel")
    get_cell(page, 2, 0).click()
    paste_text(page, "salt\t4\noil\t5")
    expect(get_cell(page, 3, 0)).to_have_text("oil")

    open_tab(page, "Columns")
    choose_option(page, "Sheet", "Notes")
    expect(page.locator(".dialog")).to_contain_text("its sheet 'Notes' is empty")
    click_button(page, "Cancel")
    expect(page.locator(".q-dialog")).to_have_count(0)
    choose_option(page, "Sheet", "Shops")
    expect(get_field(page, "Codes for unknown in n")).to_have_value("7")
    open_tab(page, "Fill")
    click_button(page, "Accept all")
    open_tab(page, "Columns")
    choose_option(page, "Sheet", "Costs")
    click_button(page, "Read it differently")
    page.get_by_label("Row of the column names").fill("1")
    click_button(page, "Read")
    expect(page.get_by_text("discards 1 change in the sheet Costs")).to_be_visible()
    click_button(page, "Keep working")
    open_tab(page, "Fill")
    expect(get_cell(page, 3, 0)).to_have_text("oil")
    expect(get_cell(page, 4, 0)).to_have_text("Total")
    workbook = openpyxl.load_workbook(io.BytesIO(download_file(page)[1]))
    assert list(workbook["Shops"].values) == [(town, n, zone) for town, zone, n in shops]
    assert list(workbook["Costs"].values)[-2:] == [("oil", 5), ("Total", "=SUM(B2:B5)")]


def test_model_file_is_opened_from_the_page(page, app_server, shop_bytes):
    open_file(page, shop_bytes())
    open_tab(page, "Columns")
    choose_option(page, "Kind of quantity", "Category")
    open_tab(page, "New row")
    expect(page.get_by_text("First, itp has to learn this table")).to_be_visible()
    upload_file(page, "Open", "broken.itp", b"x")
    expect(page.get_by_text("'broken.itp' is not an itp model file")).to_be_visible()
    upload_file(page, "Open", "shop.itp", app_server.model_path.read_bytes())
    expect(get_field(page, "order")).to_have_attribute("aria-description", "SO-1240")


# Resolves once the grid has loaded its rows, and each cell that is not a proposal has its text in `rows`.
GRID_MATCHES_SCRIPT = """rows => [...document.querySelectorAll(".ag-row .row-name")].every((name) => {
    const rowIndex = name.closest(".ag-row").getAttribute("row-index");
    const cells = document.querySelectorAll(`.ag-row[row-index="${rowIndex}"] .ag-cell`);
    return name.textContent && [...cells].every((cell) => {
        const expected = rows[name.textContent - 1][cell.getAttribute("col-id")];
        return expected === undefined || cell.matches(".proposed") || cell.textContent === expected;
    });
})"""


def test_random_actions_download_as_shown_and_survive_a_kill(page, app_server, shop_bytes):
    rng, content = random.Random(0), b"".join(shop_bytes().splitlines(keepends=True)[:14])

    def press_on_proposal(key):
        if count := page.locator(".ag-cell.proposed").count():
            page.locator(".ag-cell.proposed").nth(rng.randrange(count)).click()
            page.keyboard.press(key)

    def request_rows(action):
        listing = page.evaluate("itp.grid.getElement().api.getGridOption('context').listing")
        with page.expect_response(lambda item: item.url.endswith("/rows") and listing not in item.request.post_data):
            action()

    def edit_cell():
        type_in_cell(page, rng.randrange(2), rng.choice([2, 3, 4]), rng.choice(["?", "?", "Metz", "a;b"]))

    filter_input = page.get_by_label("order Filter Input")
    actions = [
        edit_cell,
        edit_cell,
        lambda: press_on_proposal("Space"),
        lambda: press_on_proposal("Delete"),
        lambda: request_rows(
            lambda: filter_input.fill("" if filter_input.input_value() else rng.choice(["101", "100"]))
        ),
        lambda: request_rows(page.locator(f'.ag-header-cell-sortable[col-id="{rng.choice([2, 7])}"]').click),
        lambda: page.keyboard.press("Control+z"),
    ]
    name, downloads = open_grid(page, content), []
    for action in rng.sample(actions * 2, 2 * len(actions)):
        action()
        downloads.append(download_file(page)[1])
        page.wait_for_function(
            GRID_MATCHES_SCRIPT, arg=list(csv.reader(downloads[-1].decode("cp1252").splitlines(), delimiter=";"))
        )
    assert len(set(downloads)) > 3

    type_in_cell(page, 0, 0, "last\n")
    expect(get_cell(page, 0, 0)).to_have_text("last")
    open_tab(page, "New row")
    get_field(page, "order").fill("half")
    expected = download_file(page)[1]
    app_server.kill()
    page.goto("about:blank")
    app_server.start(port=int(app_server.url.rpartition(":")[2]))
    page.goto(app_server.url)
    expect(page.locator(".offers")).to_contain_text(name)
    click_button(page, "Restore")
    expect(get_field(page, "order")).to_have_value("half")
    assert download_file(page) == (name.replace(".csv", ".edited.csv"), expected)


def test_keys_wait_for_their_row_and_rejected_text_can_be_corrected(page):
    open_file(page, b"n,units\n" + "".join(f"{n},{n % 7}\n" for n in range(900)).encode())
    open_tab(page, "Fill")
    expect(page.get_by_text("900 rows", exact=True)).to_be_visible()
    get_cell(page, 0, 0).click()
    pending_routes = []
    page.route("**/api/rows", lambda route: pending_routes.append(route))
    page.keyboard.press("Control+ArrowDown")
    expect(get_cell(page, 899, 0)).to_be_focused()
    page.keyboard.type("123")
    page.keyboard.press("Backspace")
    type_keys(page, "\t45x\n")
    expect(get_cell(page, 899, 0)).to_have_text("")
    page.unroute("**/api/rows")  # which lets the pending requests continue
    expect(page.locator(".ag-cell.changed")).to_have_text(["12"])
    expect(page.locator(".ag-cell.rejected")).to_have_text(["45x"])
    for key in ("F2", "End", "Backspace", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".ag-cell.changed")).to_have_text(["12", "45"])
    page.keyboard.type("viele\n")
    expect(page.locator(".ag-cell.rejected")).to_have_text(["viele"])
    page.keyboard.press("Escape")
    expect(page.locator(".ag-cell.changed")).to_have_text(["12", "45"])
    assert download_file(page)[1].endswith(b"898,2\n12,45\n")
