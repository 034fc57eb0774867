// Renders the results of one attempt, from `AttemptView` in attempt_view.py.
// This file is prepended to workbench.js.

const CLASS_NAMES_BY_TREND = { better: "good", worse: "bad", unclear: "" };
const SUGGEST_TOOLTIP = "One call to the writer, whose revision then runs as the next attempt";

/** Render a headline metric. The trend colours the delta if there is one, and else the value. */
function renderTile({ name, value, delta, trend, detail, button_label }, onButtonClick) {
  const trendClass = CLASS_NAMES_BY_TREND[trend];
  return createElement(
    ".tile",
    createElement(".label", name),
    createElement(
      ".value",
      value && createElement(`strong.${delta ? "" : trendClass}`, value),
      delta && createElement(`span.${trendClass}`, delta),
      button_label && createElement("button.billable", { onclick: onButtonClick }, button_label),
    ),
    createElement(".muted", detail),
  );
}

/** Render a category's row: its pass rate as a bar, and its change or its error count. */
function renderCategory([name, values]) {
  const { n: caseCount, pass_rate, after, difference = 0, errors: errorCount = 0 } = values;
  const passedCount = Math.round(caseCount * (after ?? pass_rate));
  const isImproved = difference > 0;
  const unchangedRate = Math.max(passedCount / caseCount - Math.max(difference, 0), 0);
  const changeText = `${isImproved ? "+" : ""}${(100 * difference).toFixed(1)} points`;
  return createElement(
    ".category",
    createElement("span.truncate", { title: name }, name),
    renderMeter(
      1,
      ["unchanged", unchangedRate],
      [isImproved ? "pass" : "regressed", Math.abs(difference)],
      ["error", errorCount / caseCount],
    ),
    createElement("span.numeric", `${formatNumber(passedCount)}/${formatNumber(caseCount)}`),
    errorCount
      ? createElement("span.badge.error", `${formatNumber(errorCount)} errored`)
      : createElement(`span.numeric.${isImproved ? "good" : "bad"}`, difference ? changeText : ""),
  );
}

function renderScoreTable({ score_headers, scores }) {
  const renderRow = (cellTag, cells) =>
    createElement(
      "tr",
      cells.map((cell) => createElement(cellTag, cell)),
    );
  const headerRow = renderRow("th", ["Name", ...score_headers]);
  const bodyRows = scores.map((cells) => renderRow("td", cells));
  return createElement(".table", createElement("table", headerRow, bodyRows));
}

/** Render the prompt diff. It is the only HTML from the kernel, which has escaped the prompts. */
function renderPromptDiff(html) {
  if (!html) return createElement(".muted", "None");
  const element = createElement(".diff");
  element.innerHTML = html;
  return element;
}

/** Render the categories, the prompt diff and the score table, omitting any that do not apply. */
function renderBreakdowns(results, hasPrompt) {
  const renderColumn = (label, content) =>
    createElement(".column", createElement(".label", label), content);
  const columns = [];
  if (results.categories.length > 1) {
    const rows = results.categories.map(renderCategory);
    columns.push(renderColumn("Categories", createElement(".categories", rows)));
  }
  if (results.comparison_target && hasPrompt) {
    columns.push(renderColumn("Prompt changes", renderPromptDiff(results.prompt_diff_html)));
  }
  if (results.scores.length > 0) {
    columns.push(renderColumn("Scorers and scores", renderScoreTable(results)));
  }
  return columns.length > 0 && createElement(".columns", columns);
}

function renderCase({ case_id, category, tally, input, expected, before, after, reason }) {
  const renderPair = (label, text) => [
    createElement("span.muted", label),
    createElement("span.text.output", text),
  ];
  const metadata = joinWithDots([category !== "(none)" && category, tally]);
  return createElement(
    ".case",
    createElement(
      ".text",
      createElement("strong", case_id),
      createElement("span.muted", ` ${metadata}`),
    ),
    createElement(".text", input),
    createElement(
      ".pairs",
      expected && renderPair("expected", expected),
      before !== undefined && renderPair("before", before),
      after !== undefined && renderPair(before === undefined ? "output" : "now", after),
      reason && renderPair("why", reason),
    ),
  );
}

/** Render the case lists: Broken and Fixed side by side, then the collapsible ones. */
function renderCaseLists({ cases, is_paired }, showMoreCases) {
  /** Render one list as [heading, body]. */
  function renderList(listName, title) {
    const { count, rows } = cases[listName];
    const footer = createElement(
      ".case.bar",
      createElement("span.muted", `${formatNumber(rows.length)} of ${formatNumber(count)}`),
      createElement("button", { onclick: () => showMoreCases(listName) }, "Show more"),
    );
    const content = count ? rows.map(renderCase) : createElement(".case.muted", "None");
    return [
      createElement(`span.label.${listName}`, `${title} · ${formatNumber(count)}`),
      createElement(".cases", content, count > rows.length && footer),
    ];
  }

  /** Render a list that starts collapsed if there is a comparison. Return null if it is empty. */
  function renderCollapsibleList(listName, title) {
    if (cases[listName].count === 0) return null;
    const [heading, body] = renderList(listName, title);
    const summary = createElement("summary", heading);
    return createElement(`details.${listName}`, { open: !is_paired }, summary, body);
  }

  return [
    is_paired &&
      createElement(
        ".columns",
        createElement(".column.broken", renderList("broken", "Broken")),
        createElement(".column.fixed", renderList("fixed", "Fixed")),
      ),
    renderCollapsibleList("errors", "Errors"),
    renderCollapsibleList("failing", is_paired ? "Other failures" : "Failures"),
  ];
}

/** Render the "compared with" picker. Return null if there is nothing to compare with. */
function renderTargetPicker({ selected_attempt: results, attempts, has_baseline }, selectAttempt) {
  const options = attempts
    .filter(({ number }) => number !== results.number)
    .map(({ number }) => [number, `attempt ${number}`])
    .reverse();
  if (has_baseline) options.push(["baseline", "the baseline"]);
  if (options.length === 0) return null;
  if (!results.comparison_target) options.unshift(["", "nothing"]);

  const select = createElement("select", {
    ariaLabel: "Compared with",
    onchange: () => selectAttempt(results.number, Number(select.value) || "baseline"),
  });
  setOptions(select, options, results.comparison_target ?? "");
  return [createElement("span.muted", "compared with"), select];
}

/** Explain why the selected attempt is not compared with its parent. Return null if it is. */
function explainSkippedParent({ selected_attempt: results, attempts }) {
  const { parent } = attempts.find(({ number }) => number === results.number);
  const hasParent = attempts.some(({ number }) => number === parent);
  if (results.has_explicit_target || !hasParent || results.comparison_target === parent)
    return null;
  return `It was edited from attempt ${parent}, which has too few results to compare with.`;
}

/** Render the attempt's title, target picker and scope, and the Suggest and Restore buttons. */
function renderAttemptHeader(view, actions) {
  const { number, cases, scope, spending } = view.selected_attempt;
  const canSuggest = view.has_writer && cases.failing.count + cases.broken.count > 0;
  const canRestore = view.has_prompt || view.models.length > 0;
  return createElement(
    ".head",
    createElement("strong", `Attempt ${number}`),
    renderTargetPicker(view, actions.selectAttempt),
    createElement("span.muted.grow", joinWithDots([scope, spending])),
    canSuggest &&
      createElement(
        "button.billable",
        { onclick: () => actions.startSuggestion(number), title: SUGGEST_TOOLTIP },
        "Suggest",
      ),
    canRestore &&
      createElement("button", { onclick: () => actions.restoreAttempt(number) }, "Restore"),
  );
}

/** Render the view's selected attempt. `actions` has the callbacks of its controls. */
function renderAttempt(view, actions) {
  const results = view.selected_attempt;
  const warnings = results.caveats.map((caveat) => renderWarning(caveat));
  const startHoldout = () => actions.startHoldout(results.number);
  const tiles = results.tiles.map((tile) => renderTile(tile, startHoldout));
  const notes = [explainSkippedParent(view), ...results.notes]
    .filter(Boolean)
    .map((note) => createElement("div", note));
  return [
    renderAttemptHeader(view, actions),
    warnings.length > 0 && createElement(".notices", warnings),
    tiles.length > 0 && createElement(".tiles", tiles),
    notes.length > 0 && createElement(".notes", notes),
    renderBreakdowns(results, view.has_prompt),
    renderCaseLists(results, actions.showMoreCases),
  ];
}
