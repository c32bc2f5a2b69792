// Browser-side code: HTTP requests that bypass the page's WebSocket, the grid's datasource, and file drops.
window.itp = {
  async postJson(route, body) {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
    const response = await fetch(`api/${route}`, options).catch(() => {
      throw new Error("itp does not respond. Is it still running?");
    });
    if (response.ok) return response.json();
    const errorBody = await response.json().catch(() => ({}));
    throw new Error(typeof errorBody.detail === "string" ? errorBody.detail : `itp failed (${response.status}).`);
  },

  selectFiles(id, files) {
    const uploader = getElement(id).$refs.qRef;
    uploader.reset(); // otherwise it rejects a file that it has already uploaded
    if (files) uploader.addFiles(files);
    else uploader.pickFiles();
  },

  // Columns are identified by number, so no text from the file ever becomes a key or an expression.
  grid: {
    datasource: {
      async getRows({ context, startRow, endRow, filterModel, sortModel, successCallback, failCallback }) {
        const { opened, show, column } = context;
        const filters = Object.fromEntries(Object.entries(filterModel).map(([index, model]) => [index, model.filter]));
        const order = { sort: sortModel[0]?.colId, descending: sortModel[0]?.sort === "desc" };
        const query = { opened, show, column, filters, ...order };
        // As in a spreadsheet, the row order is frozen until the filter or the sort changes.
        if (context.query !== JSON.stringify(query)) [context.query, context.listing] = [JSON.stringify(query), `${Math.random()}`];
        try {
          const request = { ...query, listing: context.listing, start: startRow, end: endRow };
          const { rows, total } = await itp.postJson("rows", request);
          successCallback(rows, total);
          if (request.listing === context.listing) getElement(context.id)?.$emit("listed", request, total);
          setTimeout(itp.keyBuffer.replayKeys); // once the grid has rendered the rows
        } catch {
          failCallback();
          itp.keyBuffer.dropKeys();
        }
      },
    },
    getText: ({ data, colDef }) => data?.texts[colDef.colId],
    getState: ({ data, colDef }) => data?.states[colDef.colId],
    // A proposal or a "?" is only displayed. If it were the cell's value, typing it again would not fire an edit.
    getValue: (cell) => (itp.grid.getState(cell) === cell.context.proposed || itp.grid.getText(cell) === "?" ? null : itp.grid.getText(cell)),
    // The grid's own events are deferred, so the click that ends an edit could reach the server before the edit.
    // The cell keeps its text until the server has journaled the new one.
    requestEdit({ context, data, colDef, newValue }) {
      getElement(context.id).$emit("edit", data.row, +colDef.colId, newValue ?? "");
      return false;
    },
    getElement: () => document.querySelector(".grid") && getElement(document.querySelector(".grid")),
    handlePaste(event) {
      if (!document.activeElement.matches(".grid .ag-cell")) return;
      const grid = itp.grid.getElement();
      const { rowIndex, column } = grid.api.getFocusedCell();
      const text = event.clipboardData.getData("text");
      if (text && /^\d+$/.test(column.getColId())) grid.$emit("pasted", rowIndex, +column.getColId(), text);
      event.preventDefault();
    },
    // A single-line editor would drop the line breaks.
    selectEditor: ({ value }) => (value?.includes("\n") ? { component: "agLargeTextCellEditor", popup: true, params: { maxLength: 1e6 } } : undefined),
    setRowFilter(id, show, column) {
      const api = getElement(id).api;
      api.stopEditing(); // another row is about to take the edited row's index
      Object.assign(api.getGridOption("context"), { show, column, query: null });
      api.onFilterChanged();
      if (column !== null) api.ensureColumnVisible(String(column), "middle");
    },
    handleFocus({ api, context, rowIndex, column }) {
      const data = api.getDisplayedRowAtIndex(rowIndex)?.data;
      if (data && column?.getColId?.() in data.texts) getElement(context.id).$emit("selected", data.row, +column.getColId());
    },
    // The grid ignores the characters that are typed with Alt, a dead key or an input method: "Łódź" would be "dź".
    startComposedEdit({ event, api, node, column }) {
      const isAltCharacter = event.altKey && !event.metaKey && /^[^a-z\d ]$/iu.test(event.key);
      if (!isAltCharacter && !["Dead", "Process"].includes(event.key)) return false;
      if (isAltCharacter) event.preventDefault();
      // With "Backspace" the editor starts empty, and receives the composed character.
      api.startEditingCell({ rowIndex: node.rowIndex, colKey: column, key: isAltCharacter ? event.key : "Backspace" });
      return true;
    },
    // Space accepts a proposal, and would otherwise start an edit or scroll. Delete skips it, or discards a rejected text.
    handleKey(cell) {
      const { event, editing, context, data, colDef } = cell;
      const actions = { [context.proposed]: { Delete: "skip" }, [context.rejected]: { Delete: "discard", Escape: "discard" } };
      const action = event.key === " " ? "accept" : actions[itp.grid.getState(cell)]?.[event.key];
      if (editing) return false;
      if (!action) return event.type === "keydown" && itp.grid.startComposedEdit(cell);
      event.preventDefault();
      if (event.type === "keydown" && data) getElement(context.id).$emit(action, data.row, +colDef.colId);
      return true;
    },
  },

  // A row that has not loaded cannot be edited, so its keys, and all that follow them, are replayed once it has.
  keyBuffer: {
    events: [],
    getFocusedRow() {
      const api = document.activeElement.closest(".grid .ag-cell") && itp.grid.getElement().api;
      const cell = api?.getFocusedCell();
      return cell && api.getDisplayedRowAtIndex(cell.rowIndex);
    },
    holdKey(event) {
      const { events, getFocusedRow } = itp.keyBuffer;
      const isShortcut = (event.ctrlKey && !event.altKey) || event.metaKey; // AltGr is Ctrl with Alt
      if (!event.isTrusted || isShortcut) return;
      const row = getFocusedRow();
      if (!events.length && !(row && !row.data && /^(.|Enter|F2|Backspace|Delete)$/u.test(event.key))) return;
      events.push(new KeyboardEvent("keydown", { key: event.key, code: event.code, shiftKey: event.shiftKey, bubbles: true, cancelable: true }));
      event.preventDefault();
      event.stopImmediatePropagation();
    },
    async replayKeys() {
      const { events, getFocusedRow, dropKeys } = itp.keyBuffer;
      while (events.length) {
        const row = getFocusedRow();
        if (!row) return dropKeys();
        if (!row.data) return;
        const [event, target] = [events.shift(), document.activeElement];
        // A synthetic event has no default action.
        if (target.dispatchEvent(event) && target.matches("input, textarea")) {
          const direction = { ArrowLeft: "left", ArrowRight: "right" }[event.key];
          const command = { Backspace: "delete", Delete: "forwardDelete" }[event.key] ?? (/^.$/u.test(event.key) && "insertText");
          if (direction) getSelection().modify(event.shiftKey ? "extend" : "move", direction, "character");
          else if (command) document.execCommand(command, false, event.key);
        }
        await new Promise((resolve) => setTimeout(resolve)); // the grid moves the focus asynchronously
      }
    },
    dropKeys() {
      const text = itp.keyBuffer.events.splice(0).map(({ key }) => (/^.$/u.test(key) ? key : ["Enter", "Tab"].includes(key) ? " " : ""));
      if (text.length) itp.grid.getElement()?.$emit("dropped", text.join("").trim());
    },
  },

  // When the focused finding is resolved, the same control of the finding that replaces it gets the focus.
  review: {
    lastFocus: null,
    getItems: () => [...document.querySelectorAll(".findings .item:not(.head)")],
    getControls: (item) => [...item.querySelectorAll("input, button")],
    rememberFocus({ target }) {
      const index = itp.review.getItems().findIndex((item) => item.contains(target));
      const item = itp.review.getItems()[index];
      itp.review.lastFocus = item ? { item, index, controlIndex: itp.review.getControls(item).indexOf(target) } : null;
    },
    async restoreFocus(restoredIndex) {
      await new Promise(requestAnimationFrame);
      const { lastFocus, getItems, getControls } = itp.review;
      const isLost = document.activeElement === document.body;
      if (!lastFocus || (!isLost && restoredIndex === null)) return;
      const items = getItems();
      const item = items[restoredIndex] ?? (lastFocus.item.isConnected ? lastFocus.item : items[lastFocus.index] ?? items.at(-1));
      const controls = item ? getControls(item) : [];
      [controls[lastFocus.controlIndex], ...controls].find((control) => control && !control.disabled)?.focus();
    },
  },
};

addEventListener("keydown", itp.keyBuffer.holdKey, { capture: true });
addEventListener("pointerdown", itp.keyBuffer.dropKeys, { capture: true }); // they were meant for the cell that loses the focus

const hasFiles = (event) => event.dataTransfer?.types.includes("Files");
addEventListener("dragover", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.remove("dragging");
  itp.selectFiles(document.querySelector(".opener"), [event.dataTransfer.files[0]]);
});
// In these lists the next item replaces a resolved one, so a double click or a key repeat would resolve it too.
for (const type of ["click", "keydown"]) {
  addEventListener(type, (event) => {
    const isRepeat = type === "click" ? event.detail > 1 : event.repeat && ["Enter", "Escape"].includes(event.key);
    if (isRepeat && event.target.closest(".findings, .causes, .proposals, .added, .details")) event.stopPropagation();
  }, { capture: true });
}
// The server defers rendering the screen again until the text in its focused box is confirmed.
let typingTarget = null;
function setTypingTarget(target) {
  if (target !== typingTarget) emitEvent("typing", target !== null);
  typingTarget = target;
}
addEventListener("input", ({ target }) => target.closest(".body") && setTypingTarget(target));
addEventListener("keydown", ({ key }) => ["Enter", "Escape"].includes(key) && setTypingTarget(null), { capture: true });
for (const type of ["focusin", "focusout"]) addEventListener(type, () => setTypingTarget(null));
addEventListener("paste", itp.grid.handlePaste);
addEventListener("focusin", itp.review.rememberFocus);
addEventListener("pointerdown", () => (itp.review.lastFocus = null));
// Leaving the page or dropping a file on it does not move the focus, so the grid would not end the edit.
for (const type of ["beforeunload", "drop"]) addEventListener(type, () => itp.grid.getElement()?.api.stopEditing(), { capture: true });
addEventListener("keydown", (event) => {
  const isZ = event.key?.toLowerCase() === "z" || event.keyCode === 90; // the latter for non-Latin layouts
  if (!(event.ctrlKey || event.metaKey) || !isZ || event.shiftKey || event.altKey) return;
  if (event.target.matches("input, textarea") && event.target.value !== event.target.dataset.initial) return;
  event.preventDefault();
  emitEvent("undo");
});
// The browser has one undo stack for all text boxes. Undoing in another box, such as a filter, would move the rows.
let historyTarget = null;
addEventListener("keydown", (event) => (historyTarget = event.target), { capture: true });
addEventListener("pointerdown", (event) => (historyTarget = event.target), { capture: true });
addEventListener("beforeinput", (event) => {
  if (event.inputType.startsWith("history") && event.target !== historyTarget) event.preventDefault();
}, { capture: true });
