// The explorer widget. See explorer.py for its view and commands.

const SELECTION_OFFSETS_BY_KEY = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 };
const STATUS_LABELS = { pass: "Passed", fail: "Failed", error: "Errors" };
// A string, an empty object or array, a punctuation character, or any other literal.
const JSON_TOKEN_PATTERN = /"(?:[^"\\]|\\.)*"|[{[]\s*[}\]]|[{}[\],:]|[^\s{}[\],:]+/g;

/**
 * Indent a JSON object or array. Return null for any other text.
 *
 * It formats token by token, because parsing and serializing would change 1.10 to 1.1.
 */
function indentJson(text) {
  try {
    if (!(JSON.parse(text) instanceof Object)) return null;
  } catch {
    return null;
  }
  let depth = 0;
  const startLine = (depthChange) => {
    depth += depthChange;
    return `\n${"  ".repeat(depth)}`;
  };
  const formatToken = (token) => {
    if (token === "{" || token === "[") return token + startLine(1);
    if (token === "}" || token === "]") return startLine(-1) + token;
    if (token === ",") return token + startLine(0);
    if (token === ":") return ": ";
    return token.startsWith('"') ? JSON.stringify(JSON.parse(token)) : token; // decodes \uXXXX
  };
  return text.match(JSON_TOKEN_PATTERN).map(formatToken).join("");
}

/** Render a caveat. One with a label reports missing results, so it is rendered as a warning. */
function renderCaveat([label, sentence]) {
  return label ? renderWarning(sentence) : createElement(".muted", sentence);
}

/** Render a case column or the output, indented if it is JSON. */
function renderTrialField([name, group, text]) {
  const json = indentJson(text);
  return renderTextField(name.replaceAll("_", " "), json ?? text, json ? `${group}.json` : group);
}

/** Render a score's badge: an error if it has no value, and nothing if it has no verdict. */
function renderScoreBadge({ value, passed }) {
  if (value === null) return renderStatusBadge("error");
  if (passed === null) return null;
  return renderStatusBadge(passed ? "pass" : "fail");
}

function renderScoreRow(score) {
  return createElement(
    "tr",
    createElement("td", renderScoreBadge(score)),
    createElement("td", createElement("strong", score.scorer)),
    createElement("td.numeric", score.value !== null && formatNumber(score.value)),
    createElement("td.reason", score.reason),
  );
}

/** Render the detail pane of a trial. */
function renderTrial({ name, status, metadata, error, fields, scores, steps, files }) {
  return [
    createElement(
      ".head",
      renderStatusBadge(status),
      createElement("strong", name),
      createElement("span.muted", metadata),
    ),
    renderError(error),
    fields.filter(([, group]) => group !== "other").map(renderTrialField),
    scores.length > 0 &&
      renderSection("Scores", createElement("table.scores", scores.map(renderScoreRow))),
    steps.length > 0 && renderSection("Transcript", renderTranscript(steps)),
    files.length > 0 && renderSection("Attachments", renderAttachments(files)),
    fields.filter(([, group]) => group === "other").map(renderTrialField),
  ];
}

/** Format the count on the All button: "2 of 6" if an incomplete run is not filtered. */
function formatTotalCount({ status_counts, trial_count, planned_trial_count }) {
  const totalCount = Object.values(status_counts).reduce((sum, count) => sum + count, 0);
  if (totalCount === trial_count && trial_count < planned_trial_count) {
    return `${formatNumber(trial_count)} of ${formatNumber(planned_trial_count)}`;
  }
  return formatNumber(totalCount);
}

/** Scroll `list` just enough to show `row`. scrollIntoView would also scroll the notebook. */
function scrollToRow(list, row) {
  if (!row) {
    list.scrollTop = 0;
    return;
  }
  const minScrollTop = row.offsetTop + row.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, minScrollTop), row.offsetTop);
}

/** Mount the widget in `container`, and return a cleanup function. anywidget calls this. */
function renderWidget({ model, el: container }) {
  const connection = new KernelConnection(model);
  const initialFilters = model.get("view").filters;
  let selectedStatus = initialFilters.status;

  const statusButtons = createElement(".segments");
  const categorySelect = createElement("select", { onchange: sendFilters, ariaLabel: "Category" });
  const searchInput = createElement("input.grow", {
    type: "search",
    value: initialFilters.search,
    oninput: sendFilters,
    ariaLabel: "Search",
    placeholder: 'Search for words, or "a phrase"',
  });
  const notices = createElement(".notices");
  const trialList = createElement(".list", { role: "listbox" });
  const pager = createElement(".pager");
  const detailPane = createElement(".detail");
  const root = mountPanel(
    container,
    "explorer",
    createElement(".bar", statusButtons, categorySelect, searchInput),
    connection.notice,
    notices,
    createElement(".split", createElement(".sidebar", trialList, pager), detailPane),
  );

  function sendFilters() {
    connection.sendCommand("filter", {
      status: selectedStatus,
      category: categorySelect.value,
      search: searchInput.value,
    });
  }

  function moveSelection(offset) {
    connection.sendCommand("move_selection", { offset });
  }

  root.addEventListener("keydown", (event) => {
    const { key, target } = event;
    const isForControl = target === categorySelect || (target === searchInput && key.length === 1);
    const offset = SELECTION_OFFSETS_BY_KEY[key];
    if (isForControl || !offset || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    moveSelection(offset);
  });

  /** Render the button that filters by `status`. An empty `status` matches every trial. */
  function renderStatusButton(status, label, countText) {
    const onclick = () => {
      selectedStatus = status;
      sendFilters();
    };
    const properties = { ariaPressed: String(status === selectedStatus), onclick };
    return createElement("button", properties, label, createElement("span.muted", countText));
  }

  function updateFilterControls(view) {
    const categoryOptions = view.category_counts.map(([name, count]) => [
      name,
      `${name} (${formatNumber(count)})`,
    ]);
    const selectedCategory = categorySelect.length ? categorySelect.value : initialFilters.category;
    setOptions(categorySelect, [["", "Every category"], ...categoryOptions], selectedCategory);
    categorySelect.hidden = categoryOptions.length < 2;
    setChildren(
      statusButtons,
      renderStatusButton("", "All", formatTotalCount(view)),
      Object.entries(STATUS_LABELS).map(([status, label]) =>
        renderStatusButton(status, label, formatNumber(view.status_counts[status] ?? 0)),
      ),
    );
  }

  /** Render the list rows of the current page. */
  function renderRows({ rows, page_start, selected_index }) {
    return rows.map(([status, name, input], rowIndex) => {
      const index = page_start + rowIndex;
      return createElement(
        ".row",
        {
          role: "option",
          ariaSelected: String(index === selected_index),
          onclick: () => connection.sendCommand("select", { index }),
        },
        createElement(`span.symbol.${status}`, { title: status }, STATUS_SYMBOLS[status]),
        createElement("strong", name),
        createElement("span.truncate", input),
      );
    });
  }

  /** Render the page's range, and the Previous and Next buttons if there are several pages. */
  function renderPager({ rows, match_count, page_size, page_start, selected_index }) {
    const renderPageButton = (label, targetIndex) => {
      const disabled = targetIndex < 0 || targetIndex >= match_count;
      const onclick = () => moveSelection(targetIndex - selected_index);
      return createElement("button", { disabled, onclick }, label);
    };
    const range = `${formatNumber(page_start + 1)}–${formatNumber(page_start + rows.length)}`;
    return [
      createElement(
        "span.muted.grow",
        match_count > 0 && `${range} of ${formatNumber(match_count)}`,
      ),
      match_count > page_size && [
        renderPageButton("Previous", page_start - page_size),
        renderPageButton("Next", page_start + page_size),
      ],
    ];
  }

  return observeTrait(model, "view", (view) => {
    connection.recordMessage();
    updateFilterControls(view);
    setChildren(notices, renderError(view.error), view.caveats.map(renderCaveat));
    setChildren(trialList, renderRows(view));
    setChildren(pager, renderPager(view));
    setChildren(
      detailPane,
      view.trial ? renderTrial(view.trial) : createElement(".empty.muted", "No trial matches."),
    );
    detailPane.scrollTop = 0;
    scrollToRow(trialList, trialList.children[view.selected_index - view.page_start]);
  });
}

export default { render: renderWidget };
