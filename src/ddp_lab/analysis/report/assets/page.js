"use strict";

const axis = { gridcolor: "#e9ecf1", zeroline: false, automargin: true, title: { standoff: 8 }, ticklabelstandoff: 4 };
const template = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#465161" },
    margin: { l: 10, r: 10, t: 28, b: 10 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { namelength: -1 },
    xaxis: axis,
    yaxis: axis,
  },
};

async function draw(plot) {
  if (plot.data) return Plotly.Plots.resize(plot);
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  return Plotly.newPlot(plot, data, { ...layout, template }, { responsive: true, displayModeBar: false });
}

// Only the chosen run's charts are drawn: a hidden one has no size.
function drawVisible() {
  const plots = [...document.querySelectorAll(".plot")].filter((plot) => plot.offsetParent);
  document.body.dataset.drawn = "no";
  Promise.all(plots.map(draw)).then(() => (document.body.dataset.drawn = "yes"));
}

function showChosenRun() {
  const chosen = document.getElementById("run")?.selectedIndex ?? 0;
  document.querySelectorAll(".run").forEach((run, index) => (run.hidden = index !== chosen));
  drawVisible();
}

document.getElementById("run")?.addEventListener("change", showChosenRun);
window.addEventListener("pageshow", showChosenRun);
