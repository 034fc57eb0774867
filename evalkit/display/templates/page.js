// Plots the report's charts, and prepares the page for printing. Jinja fills in the theme's colors.
const PRINT_WIDTH_PX = 680;

/** Return whether a CSS color is light. It is set on `element`, so that the browser parses it. */
function isLightColor(color, element) {
  element.style.color = color;
  const [red, green, blue] = getComputedStyle(element)
    .color.match(/[\d.]+/g)
    .map(Number);
  return 0.3 * red + 0.6 * green + 0.1 * blue > 150;
}

/** Plot the figure whose JSON is in the element after `container`. */
function plotChart(container) {
  const figure = JSON.parse(container.nextElementSibling.textContent);
  const { layout } = figure;
  const theme = layout.template?.layout ?? {};
  const textColor = layout.font?.color ?? theme.font?.color ?? "#444";
  const backgroundColor = layout.paper_bgcolor ?? theme.paper_bgcolor;
  const hasEvalkitTheme =
    textColor === "{{ neutral_color }}" && backgroundColor === "{{ transparent_color }}";
  if (hasEvalkitTheme) {
    container.classList.add("ours");
  } else {
    // The figure's background may be transparent, so add one that contrasts with its text.
    container.style.background = isLightColor(textColor, container) ? "#14171c" : "#fff";
  }
  if (container.offsetWidth < 500) layout.font = { ...layout.font, size: 10 };
  if (layout.width > container.offsetWidth) delete layout.width;
  Plotly.newPlot(container, { ...figure, config: { ...figure.config, responsive: true } });
}

const chartContainers = [...document.querySelectorAll(".chart")];
chartContainers.forEach(plotChart);

/** Set the width of every chart, in pixels. With null, each fits its container. */
function setChartWidth(width) {
  for (const container of chartContainers)
    Plotly.relayout(container, { width, height: container.offsetHeight });
}

// For printing, expand every collapsed element except case rows, and fit the charts to the paper.
let collapsedElements = [];
addEventListener("beforeprint", () => {
  collapsedElements = [...document.querySelectorAll("details:not([open], .ek-case)")];
  for (const details of collapsedElements) details.open = true;
  setChartWidth(PRINT_WIDTH_PX);
});
addEventListener("afterprint", () => {
  for (const details of collapsedElements) details.open = false;
  setChartWidth(null);
});
