// The new-row form. Key handling never waits for the server: Tab moves the focus immediately, and the suggestion is
// applied when the response for exactly the typed text arrives. The row therefore does not depend on typing speed.
import view from "row_form_view";

// Verifying a row keeps the server busy for longer than a keystroke may take, so it waits for a pause in typing.
const WARNINGS_DEBOUNCE_MS = 250;

export default {
  ...view,
  props: { fields: Array, opened: Number, start: Object, version: Number },
  data() {
    return {
      // `sources` holds, for each accepted suggestion, the names of the fields from which it was derived.
      row: { texts: [...this.start.texts], done: [...this.start.done], sources: [...this.start.sources] },
      focus: this.start.focus,
      arrowOffset: null, // the selection's offset from the default choice, set by the arrow keys
      isDismissed: false, // Escape has dismissed the focused field's suggestion
      cachedResponse: { key: "", suggestions: [] },
      pendingTaskCount: 0, // requests that are queued or in flight
      warnings: [],
      addedRowWarnings: [],
      status: "",
      errorMessage: "",
    };
  },
  watch: {
    version() {
      this.discardSuggestions();
    },
  },
  created() {
    this.queue = Promise.resolve();
    this.pendingRowCount = 0; // rows not yet stored by the server
    this.pendingTabs = new Set(); // Tab presses whose suggestion has not arrived
  },
  mounted() {
    this.focusField(this.focus);
    this.syncDraft();
    window.addEventListener("beforeunload", this.preventUnload);
  },
  unmounted() {
    clearTimeout(this.warningsTimer);
    window.removeEventListener("beforeunload", this.preventUnload);
  },
  methods: {
    ...view.methods,

    setText(index, text) {
      this.row.texts[index] = text;
      this.row.done[index] = false;
      this.row.sources[index] = null;
      this.arrowOffset = null;
      this.status = "";
      if (!this.hasRejectedRow) this.errorMessage = "";
      this.syncDraft();
    },
    // Pastes cells copied from a spreadsheet, which quotes those that contain a tab or a line break.
    pasteCells(index, event) {
      const text = event.clipboardData.getData("text").replace(/[\r\n]+$/, "");
      if (!/[\t\n]/.test(text)) return;
      event.preventDefault();
      const matches = [...`\t${text}`.matchAll(/(\t|\r?\n)(?:"((?:[^"]|"")*)"(?=$|[\t\r\n])|([^\t\r\n]*))/g)];
      const cells = matches.map(([, , quoted, plain]) => (quoted?.replaceAll('""', '"') ?? plain).trim());
      const remainingFieldCount = this.fields.length - index;
      this.status = this.errorMessage = "";
      if (matches.some(([, before]) => before.endsWith("\n"))) this.errorMessage = "Nothing was pasted. Paste one row at a time.";
      else if (cells.slice(remainingFieldCount).some(Boolean)) this.errorMessage = `Nothing was pasted: ${cells.length} cells do not fit into the ${remainingFieldCount} fields from here on.`;
      if (this.errorMessage) return;
      cells.slice(0, remainingFieldCount).forEach((cell, offset) => this.commitField(index + offset, cell));
      this.focusField(index + cells.length);
    },
    handleFocus(index) {
      if (index === this.focus) return;
      const previousIndex = this.focus;
      if (previousIndex >= 0 && this.row.texts[previousIndex] && !this.hasPendingTab(this.row, previousIndex)) this.row.done[previousIndex] = true;
      [this.focus, this.arrowOffset, this.isDismissed] = [index, null, false];
      this.syncDraft();
    },
    handleKey(index, event) {
      if (event.isComposing || event.altKey) return;
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
        if (this.arrowOffset !== null || this.row.texts[index]) this.acceptSuggestion(index);
        this.addRow();
      } else if ((event.key === "Tab" && !event.shiftKey) || event.key === "Enter") {
        if (event.key === "Tab" || this.arrowOffset !== null) this.acceptSuggestion(index);
        else this.row.done[index] = true;
        this.focusField(index + 1);
      } else if (event.key === "ArrowDown" || event.key === "ArrowUp") {
        this.moveSelection(event.key === "ArrowDown" ? 1 : -1);
      } else if (event.key === "Escape") {
        [this.arrowOffset, this.isDismissed] = [null, true];
      } else return;
      event.preventDefault();
    },
    applyRepair(warning) {
      if (warning) this.commitField(warning.index, warning.repair);
    },
    moveSelection(delta) {
      const getIndex = (arrowOffset) => this.getChoiceIndex(this.fieldSuggestions, arrowOffset, this.isDismissed || this.row.done[this.focus]);
      const nextOffset = (this.arrowOffset ?? 0) + delta;
      if (this.busy || getIndex(nextOffset) !== getIndex(this.arrowOffset)) this.arrowOffset = nextOffset;
    },
    focusField(index) {
      const target = this.$refs.inputs.find((input) => +input.dataset.index === index) ?? this.$refs.add;
      target.focus();
      target.select?.();
    },
    selectChoice(choice) {
      this.commitField(this.focus, choice.text, this.getSources(choice, this.fieldSuggestions, this.row.texts[this.focus], this.row.done));
      this.focusField(this.focus + 1);
    },
    commitField(index, text, sources = null) {
      this.row.texts[index] = text;
      this.row.sources[index] = sources;
      this.row.done[index] = true;
      this.syncDraft();
    },
    acceptSuggestion(index) {
      const { row, arrowOffset } = this;
      const [typed, skipPrefill] = [row.texts[index], this.isDismissed || row.done[index]];
      if ((skipPrefill && arrowOffset === null) || !this.fields[index].predicted) {
        row.done[index] ||= typed !== "";
        return;
      }
      // Snapshot the completed fields, so that fields typed later do not affect this suggestion.
      const known = row.done.map((done, other) => done || this.hasPendingTab(row, other));
      const tab = { row, index };
      this.pendingTabs.add(tab);
      this.enqueueTask(async () => {
        const done = known.map((isDone, other) => isDone && row.done[other]);
        const fieldSuggestions = await this.fetchSuggestions(done, row, index, typed).then((suggestions) => suggestions[index], this.showError);
        this.pendingTabs.delete(tab);
        if (row.texts[index] !== typed) return;
        const choice = fieldSuggestions?.choices[this.getChoiceIndex(fieldSuggestions, arrowOffset, skipPrefill)];
        row.texts[index] = choice?.text ?? typed;
        row.sources[index] = this.getSources(choice, fieldSuggestions, typed, done);
        row.done[index] ||= Boolean(typed || choice);
        this.syncDraft();
      });
    },
    hasPendingTab(row, index) {
      return [...this.pendingTabs].some((tab) => tab.row === row && tab.index === index);
    },
    resetRow() {
      this.row = { texts: this.fields.map(() => ""), done: this.fields.map(() => false), sources: [] };
      [this.cachedResponse, this.warnings, this.arrowOffset, this.isDismissed] = [{ key: "", suggestions: [] }, [], null, false];
      // The next key event may arrive before Vue has rendered.
      for (const input of this.$refs.inputs) input.value = "";
      this.focusField(0);
      this.syncDraft();
    },
    addRow() {
      const row = this.row;
      this.pendingRowCount++;
      this.enqueueTask(async () => {
        const done = row.texts.map((text, index) => row.done[index] || text !== "");
        const typed = this.buildRequest(row.texts, done, -1, row.sources);
        try {
          const name = await itp.postJson("add", typed);
          [this.status, this.errorMessage, this.addedRowWarnings] = ["Row added.", "", []];
          this.$emit("added");
          this.discardSuggestions();
          itp.postJson("warnings", typed).then((warnings) => {
            this.addedRowWarnings = warnings.filter((item) => item && !item.isMinor).map((item) => `In ${name}: ${item.reason}`);
          }, this.showError);
        } catch (error) {
          // Restore the rejected row to the form or, if the form is in use, quote it in the message.
          this.hasRejectedRow = this.row.texts.some(Boolean) && row.texts.some(Boolean);
          if (this.hasRejectedRow) error.message += ` Not added: ${row.texts.filter(Boolean).join(", ")}`;
          else if (row.texts.some(Boolean)) this.row = row;
          this.syncDraft();
          throw error;
        } finally {
          this.pendingRowCount--;
        }
      });
      this.resetRow(); // its request is queued after the task above, so that the added row is in the history
    },
    // Suggestions depend on the table's last rows, so they are requested again when those change.
    discardSuggestions() {
      this.cachedResponse.key = "";
      this.syncDraft();
    },

    preventUnload(event) {
      if (this.pendingRowCount) event.preventDefault();
    },
    enqueueTask(task) {
      this.pendingTaskCount++;
      this.queue = this.queue.then(task).catch(this.showError).finally(() => this.pendingTaskCount--);
    },
    // A choice that the user typed or selected is evidence of its own, so only the prefilled one has sources.
    getSources(choice, fieldSuggestions, typed, done) {
      if (typed || !fieldSuggestions?.isPrefilled || choice !== fieldSuggestions.choices[0]) return null;
      return this.fields.filter((_, index) => done[index]).map(({ name }) => name);
    },
    buildRequest(texts, done, focus, sourcesByIndex = []) {
      const names = this.fields.map(({ name }) => name);
      const sources = Object.fromEntries(names.map((name, index) => [name, sourcesByIndex[index]]).filter(([, item]) => item));
      return { opened: this.opened, names, texts: [...texts], done: [...done], focus, sources };
    },
    showError(error) {
      this.errorMessage = error.message;
    },
    async fetchSuggestions(done, row, focus, typed) {
      const texts = row.texts.map((text, index) => (index === focus ? typed : done[index] ? text : ""));
      const request = this.buildRequest(texts, done, focus);
      const key = JSON.stringify(request);
      if (key === this.cachedResponse.key) return this.cachedResponse.suggestions;
      const suggestions = await itp.postJson("suggestions", request);
      if (row === this.row) this.cachedResponse = { key, suggestions };
      return suggestions;
    },
    syncDraft() {
      clearTimeout(this.warningsTimer);
      this.$emit("draft", this.buildRequest(this.row.texts, this.row.done, this.focus, this.row.sources));
      if (this.isRefreshQueued) return;
      this.isRefreshQueued = true;
      this.enqueueTask(async () => {
        this.isRefreshQueued = false;
        if (this.pendingTabs.size) return this.syncDraft();
        await this.fetchSuggestions(this.row.done, this.row, this.focus, this.row.texts[this.focus]);
        this.scheduleWarnings();
      });
    },
    scheduleWarnings() {
      clearTimeout(this.warningsTimer);
      this.warningsTimer = setTimeout(this.fetchWarnings, WARNINGS_DEBOUNCE_MS);
    },
    async fetchWarnings() {
      const row = this.row;
      const texts = row.texts.map((text, index) => (row.done[index] ? text : ""));
      const request = this.buildRequest(texts, row.done, -1, row.sources);
      if (this.isFetchingWarnings || JSON.stringify(request) === this.lastWarningsKey) return;
      [this.isFetchingWarnings, this.lastWarningsKey] = [true, JSON.stringify(request)];
      const warnings = row.done.some(Boolean) ? await itp.postJson("warnings?interruptible=true", request).catch(this.showError) : [];
      if (warnings === null) this.lastWarningsKey = ""; // interrupted, so it is requested again
      if (row === this.row && warnings) this.warnings = warnings.map((item, index) => item && { ...item, text: texts[index] });
      this.isFetchingWarnings = false;
      this.scheduleWarnings();
    },
  },
};
