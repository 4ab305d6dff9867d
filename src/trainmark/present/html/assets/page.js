"use strict";

const COLOURS = ["#3b82d6", "#e08a1e", "#2fa372", "#c2569f", "#8a7be0", "#d0574b", "#2aa7b8", "#97923a"];
const NARROW_PIXELS = 560;

function drawChart(container, width = container.clientWidth) {
  const { data, layout } = JSON.parse(container.dataset.figure);
  const axis = { automargin: true, fixedrange: true, zeroline: false };
  const yaxis = { ...axis, ...layout.yaxis };
  if (yaxis.ticktext && width < NARROW_PIXELS) {
    yaxis.ticktext = yaxis.ticktext.map((label) => label.replace(" · ", "<br>"));
    yaxis.tickfont = { size: 10 };
  }
  const fullLayout = {
    colorway: COLOURS,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 12 },
    margin: { l: 8, r: 16, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis,
    width,
    height: parseInt(container.style.height),
  };
  Plotly.react(container, data, fullLayout, { displayModeBar: false });
}

function drawCharts() {
  document.querySelectorAll(".chart").forEach((container) => drawChart(container));
}

const unpacked = new WeakMap();

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function fill(fold) {
  const list = fold.parentElement;
  if (!fold.open || !list?.dataset.packed || fold.children.length > 1) return;
  if (!unpacked.has(list)) unpacked.set(list, unpack(list.dataset.packed));
  const content = fold.appendChild(document.createElement("div"));
  content.innerHTML = (await unpacked.get(list))[[...list.children].indexOf(fold)];
}

// For browsers whose style sheets cannot open a fold.
function openForPrinting() {
  const closed = document.querySelectorAll("details.prints:not([open])");
  closed.forEach((fold) => (fold.open = true));
  addEventListener("afterprint", () => closed.forEach((fold) => (fold.open = false)), { once: true });
}

let drawnWidth = innerWidth;
document.documentElement.classList.add("scripted");
addEventListener("beforeprint", openForPrinting);
document.addEventListener("toggle", (event) => fill(event.target), true);
matchMedia("print").addEventListener("change", drawCharts);
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) drawCharts();
  drawnWidth = innerWidth;
});
drawCharts();
