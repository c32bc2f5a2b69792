// The template and computed properties of the new-row form. Its state is in row_form.js.
export default {
  template: `
    <div class="split" @keydown.alt.enter.exact.prevent="applyRepair(shortcutWarning)">
      <div class="stack">
        <div class="card entry" :aria-busy="busy">
          <div class="fields">
            <label v-for="(field, index) in fields" :class="['field', getWarningClass(index)]">
              <span class="caption">
                <span class="truncated strong" :title="field.name">{{ field.name }}</span>
                <span class="truncated muted">{{ getNote(index) }}</span>
              </span>
              <span class="control">
                <span class="ghost" aria-hidden="true"><i>{{ row.texts[index] }}</i><b :class="{ none: isEmpty(index) }">{{ getGhostText(index) }}</b></span>
                <input ref="inputs" :data-index="index" :value="row.texts[index]" :aria-label="field.name" autocomplete="off"
                  spellcheck="false" :aria-invalid="getWarningClass(index) === 'invalid'" :aria-description="getGhostText(index)"
                  @input="setText(index, $event.target.value)" @paste="pasteCells(index, $event)"
                  @keydown="handleKey(index, $event)" @focus="handleFocus(index)">
              </span>
            </label>
          </div>
          <div class="line">
            <button ref="add" class="plain main" @click="addRow" @focus="handleFocus(-1)">Add row</button>
            <button class="plain" @click="resetRow">Clear</button>
            <span role="status" :class="errorMessage ? 'error' : 'muted'">{{ errorMessage || status }}</span>
          </div>
        </div>
        <slot></slot>
      </div>
      <div class="stack sticky">
        <div v-for="item in visibleWarnings" :class="['card pad field-warning', { minor: item.isMinor }]" role="alert">
          <div class="strong truncated">{{ item.isMinor ? "" : "Check " }}{{ fields[item.index].name }}</div>
          <div>{{ item.reason }}</div>
          <button v-if="item.repair !== null" class="plain" @mousedown.prevent @click="applyRepair(item)">
            {{ item.repair ? "Use " + item.repair : "Leave it empty" }}
          </button>
          <kbd v-if="item === shortcutWarning">Alt+Enter</kbd>
        </div>
        <div v-for="reason in addedRowWarnings" class="card pad field-warning" role="alert">{{ reason }}</div>
        <div v-if="focus >= 0" class="card pad choices" role="listbox" aria-label="Choices">
          <div class="strong truncated">{{ fields[focus].name }}</div>
          <div v-for="(choice, choiceIndex) in choices" role="option" :aria-selected="choiceIndex === selectedIndex" class="choice"
            :style="{ '--share': 100 * choice.fraction + '%' }" @mousedown.prevent @click="selectChoice(choice)">
            <span :class="['truncated', { none: !choice.text }]">{{ choice.text || "leave empty" }}</span>
            <span class="muted">{{ choice.note }}</span>
          </div>
          <div class="muted small">{{ hint }}</div>
        </div>
        <div class="keys muted small">
          <kbd>Tab</kbd><span>accept the grey suggestion</span>
          <kbd>Enter</kbd><span>keep what is typed, or leave empty</span>
          <kbd>↓ ↑</kbd><span>pick another choice</span>
          <kbd>Ctrl+Enter</kbd><span>add the row</span>
        </div>
      </div>
    </div>`,
  computed: {
    busy() {
      return this.pendingTaskCount > 0;
    },
    fieldSuggestions() {
      return this.cachedResponse.suggestions[this.focus];
    },
    choices() {
      return this.fieldSuggestions?.choices ?? [];
    },
    selectedIndex() {
      return this.getChoiceIndex(this.fieldSuggestions, this.arrowOffset, this.isDismissed || this.row.done[this.focus]);
    },
    hint() {
      if (!this.fields[this.focus].predicted) return "The model does not have this column.";
      if (!this.fieldSuggestions || this.fieldSuggestions.isPrefilled || this.row.done[this.focus]) return "";
      return this.row.texts[this.focus] ? "Tab keeps what you typed." : "Too unsure to suggest one.";
    },
    visibleWarnings() {
      return this.fields.flatMap((_, index) => (this.getWarningClass(index) ? [{ ...this.warnings[index], index }] : []));
    },
    // The warning that Alt+Enter repairs: that of the focused field, or else the first.
    shortcutWarning() {
      const repairable = this.visibleWarnings.filter((item) => item.repair !== null);
      return repairable.find((item) => item.index === this.focus) ?? repairable[0];
    },
  },
  methods: {
    getChoiceIndex(fieldSuggestions, arrowOffset, skipPrefill) {
      const first = fieldSuggestions?.isPrefilled && !skipPrefill ? 0 : -1;
      return arrowOffset === null ? first : Math.min(Math.max(first + arrowOffset, 0), (fieldSuggestions?.choices.length ?? 0) - 1);
    },
    getSuggestedChoice(index) {
      if (index === this.focus) return this.choices[this.selectedIndex];
      const fieldSuggestions = this.cachedResponse.suggestions[index];
      return fieldSuggestions?.isPrefilled && !this.row.done[index] ? fieldSuggestions.choices[0] : undefined;
    },
    isEmpty(index) {
      return !this.row.texts[index] && (this.row.done[index] || this.getSuggestedChoice(index)?.text === "");
    },
    getGhostText(index) {
      const [typed, text] = [this.row.texts[index], this.getSuggestedChoice(index)?.text ?? ""];
      if (!typed && !text) return this.isEmpty(index) ? (this.row.done[index] ? "(empty)" : "leave empty") : "";
      return text.toLowerCase().startsWith(typed.toLowerCase()) ? text.slice(typed.length) : "";
    },
    getNote(index) {
      const isUncertain = this.cachedResponse.suggestions[index] && !this.row.done[index] && !this.row.texts[index];
      return this.getSuggestedChoice(index)?.note ?? (isUncertain ? "unsure" : "");
    },
    getWarningClass(index) {
      const warning = this.warnings[index];
      if (!warning || !this.row.done[index] || warning.text !== this.row.texts[index]) return "";
      return warning.isMinor ? "unusual" : "invalid";
    },
  },
};
