// The interactive case table. A `row` has the attributes of `CaseRow` in reporting/case_table.py.
// Text is inserted only as text nodes, by `buildNode` in trial_view.js, so it is never parsed as HTML.
const MAX_INITIAL_ROWS = 10;
const ROWS_PER_PAGE = 100;

const formatNumber = (value) => value.toLocaleString("en");
const hasBothOutputs = (row) => row.before !== null && row.after !== "";

/** Decode the `data-rows` attribute: a prefix, then compressed JSON Lines in base64. */
async function unpackRows(packedRows) {
  const binary = atob(packedRows.slice(packedRows.indexOf(":") + 1));
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const lines = (await new Response(stream).text()).split("\n").filter(Boolean);
  return lines.map((line) => {
    const row = JSON.parse(line);
    row.searchText = buildSearchText(row);
    return row;
  });
}

/** Return all of a row's searchable text, in lowercase. */
function buildSearchText(row) {
  const fieldTexts = [...row.case_fields, ...row.result_fields, ...row.steps].map(
    ([, text]) => text,
  );
  const captions = row.attachments.map(([caption]) => caption);
  const texts = [
    row.id,
    row.change,
    row.category,
    row.input,
    row.before,
    row.after,
    ...fieldTexts,
    ...captions,
  ];
  return texts.join("\n").toLowerCase();
}

/** Render a collapsed row, with an excerpt of each output at their first difference. */
function renderRowSummary(row, isCompared, stylesByStanding) {
  const isDifferent = hasBothOutputs(row) && row.before !== row.after;
  const differenceIndex = isDifferent ? getCommonPrefixLength(row.before, row.after) : 0;
  const excerpts = [row.before ?? "", row.after].map((text) =>
    extractExcerpt(text, differenceIndex),
  );
  const isPastTruncation = row.is_before_truncated && differenceIndex >= row.before.length - 1;
  const [before, after] =
    hasBothOutputs(row) && !isPastTruncation ? renderWordDiff(...excerpts) : excerpts;
  const renderCell = (label, ...children) => {
    const cell = buildNode("span", "ek-cell", ...children);
    cell.dataset.name = label;
    return cell;
  };
  const renderNote = (text) => text && buildNode("span", "ek-small", text);
  const badge = buildNode(
    "span",
    `ek-badge ek-${stylesByStanding[row.change] ?? "muted"}`,
    row.change,
  );
  const hasBeforeNote = row.is_before_truncated || row.before === null || row.after_note;
  return buildNode(
    "summary",
    "ek-row",
    buildNode(
      "span",
      "ek-cell ek-id",
      buildNode("b", "", row.id),
      " ",
      badge,
      " ",
      renderNote(row.category),
    ),
    renderCell("Input", extractExcerpt(row.input)),
    isCompared &&
      renderCell(
        "Before",
        buildNode("span", "ek-mono", before),
        hasBeforeNote && renderNote(row.before_note),
      ),
    renderCell(
      isCompared ? "Now" : "Output",
      buildNode("span", "ek-mono", after),
      renderNote(row.after_note),
      renderNote(extractExcerpt(row.reason)),
    ),
  );
}

/** Render the content of an expanded row. */
function renderRowDetails(row, isCompared) {
  const renderField = (label, body, className = "") =>
    buildNode("div", `ek-part ${className}`, buildNode("div", "ek-label", label), body);
  const renderTextField = ([label, text]) => renderField(label, buildNode("div", "ek-text", text));
  const renderOutput = (label, note, nodes) =>
    renderField(
      note ? `${label} · ${note}` : label,
      buildNode("div", "ek-text ek-mono ek-output", nodes),
      "ek-half",
    );
  // If the baseline's output was truncated, only the prefix before its "…" is compared.
  const prefixLength = row.is_before_truncated ? row.before.length - 1 : Infinity;
  const outputs = [row.before ?? "", row.after];
  const prefixes = outputs.map((output) => output.slice(0, prefixLength));
  const markedPrefixes = hasBothOutputs(row) ? renderWordDiff(...prefixes) : prefixes;
  const [before, after] = outputs.map((output, index) =>
    [markedPrefixes[index], output.slice(prefixLength)].flat(),
  );
  return buildNode(
    "div",
    "ek-opened",
    row.attachments.length > 0 && renderField("Attachments", renderAttachments(row.attachments)),
    [["Input", row.input], ...row.case_fields].map(renderTextField),
    row.steps.length > 0 && renderField("Transcript", renderTranscript(row.steps)),
    buildNode(
      "div",
      "ek-pair",
      isCompared && renderOutput("Before", row.before_note, before),
      renderOutput(isCompared ? "Now" : "Output", row.after_note, after),
    ),
    row.result_fields.map(renderTextField),
  );
}

/** Return the non-empty views: named row filters, each with a button. The first is the default. */
function buildViews(rows) {
  const changes = [...new Set(rows.map((row) => row.change))];
  return [
    { name: "Blocking", includesRow: (row) => row.blocks },
    { name: "Changed", includesRow: (row) => row.is_changed },
    { name: "All", includesRow: () => true },
    ...changes.map((change) => ({ name: change, includesRow: (row) => row.change === change })),
  ].filter((view) => rows.some(view.includesRow));
}

/** Render a <select> of the distinct non-empty `values`. It is hidden if there are none. */
function renderFilterSelect(label, values) {
  const options = [...new Set(values)]
    .filter(Boolean)
    .sort()
    .map((value) => new Option(value, value));
  const select = buildNode("select", "", new Option(`Any ${label.toLowerCase()}`, ""), options);
  return Object.assign(select, { ariaLabel: label, hidden: !options.length });
}

/** Replace the prerendered rows of `table` with `rows`, and add search, filters and pagination. */
function initializeTable(table, rows, { isCompared, prerenderedCount, stylesByStanding }) {
  const searchInput = buildNode("input", "");
  Object.assign(searchInput, {
    type: "search",
    placeholder: "Search cases",
    ariaLabel: "Search cases",
  });
  const categorySelect = renderFilterSelect(
    "Category",
    rows.map((row) => row.category),
  );
  const scorerSelect = renderFilterSelect(
    "Scorer",
    rows.flatMap((row) => row.scorers),
  );
  const statusText = Object.assign(buildNode("span", ""), { role: "status" });
  const showMoreButton = buildNode("button", "");
  const views = buildViews(rows);
  const allView = views.find((view) => view.name === "All");
  const initialRowLimit = Math.min(MAX_INITIAL_ROWS, prerenderedCount);
  let rowLimit = initialRowLimit;
  let selectedView = null;

  /** Return a row's cached element. Its details are rendered when it is first clicked. */
  function getRowElement(row) {
    if (!row.element) {
      const summary = renderRowSummary(row, isCompared, stylesByStanding);
      summary.addEventListener(
        "click",
        () => row.element.append(renderRowDetails(row, isCompared)),
        { once: true },
      );
      row.element = buildNode("details", "ek-case", summary);
    }
    return row.element;
  }

  /** Display the first `maxRows` rows that match the search, the filters and the active view. */
  function showRows(maxRows) {
    rowLimit = maxRows;
    const searchWords = searchInput.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matchingRows = rows.filter(
      (row) =>
        (!categorySelect.value || row.category === categorySelect.value) &&
        (!scorerSelect.value || row.scorers.includes(scorerSelect.value)) &&
        searchWords.every((word) => row.searchText.includes(word)),
    );
    // Until the user selects a view, a search or a filter applies to all rows.
    const isFiltered = searchWords.length || categorySelect.value || scorerSelect.value;
    const activeView = selectedView ?? (isFiltered ? allView : views[0]);
    for (const view of views) {
      view.button.ariaPressed = view === activeView;
      view.button.lastChild.textContent = formatNumber(
        matchingRows.filter(view.includesRow).length,
      );
    }
    const viewRows = matchingRows.filter(activeView.includesRow);
    const visibleRows = viewRows.slice(0, rowLimit);
    table.querySelector(".ek-rows").replaceChildren(...visibleRows.map(getRowElement));
    statusText.textContent = `Showing ${formatNumber(visibleRows.length)} of ${formatNumber(viewRows.length)}`;
    if (activeView !== allView) statusText.textContent += ` (${activeView.name.toLowerCase()})`;
    const hiddenCount = viewRows.length - visibleRows.length;
    showMoreButton.hidden = hiddenCount === 0;
    showMoreButton.textContent = `Show ${Math.min(hiddenCount, ROWS_PER_PAGE)} more`;
  }

  for (const view of views) {
    view.button = buildNode("button", "", view.name, " ", buildNode("b", ""));
    view.button.onclick = () => {
      selectedView = view;
      showRows(initialRowLimit);
    };
  }
  for (const control of [searchInput, categorySelect, scorerSelect])
    control.oninput = () => showRows(initialRowLimit);
  showMoreButton.onclick = () => showRows(rowLimit + ROWS_PER_PAGE);

  // A printed page has no "Show more" button, so its row limit covers every blocking case.
  let screenRowLimit;
  addEventListener("beforeprint", () => {
    screenRowLimit = rowLimit;
    showRows(Math.max(rowLimit, rows.filter((row) => row.blocks).length));
  });
  addEventListener("afterprint", () => showRows(screenRowLimit));

  table.prepend(
    buildNode("div", "ek-filters", searchInput, categorySelect, scorerSelect),
    buildNode(
      "div",
      "ek-views",
      views.map((view) => view.button),
    ),
  );
  table.querySelector(".ek-foot").replaceChildren(showMoreButton, statusText);
  showRows(initialRowLimit);
}

// A custom element is notified when it is attached to the DOM, which a notebook can do at any time.
// All notebooks in a JupyterLab window share one definition, so rename it if the row format changes.
if (!customElements.get("ek-case-data")) {
  customElements.define(
    "ek-case-data",
    class extends HTMLElement {
      connectedCallback() {
        this.initialization ??= unpackRows(this.dataset.rows).then((rows) =>
          initializeTable(this.parentElement, rows, JSON.parse(this.dataset.options)),
        );
      }
    },
  );
}
