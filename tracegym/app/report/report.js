
const sections = document.querySelectorAll(".charts");
JSON.parse(document.getElementById("curves").textContent).forEach((charts, at) => {
  const figures = charts.map(figure);
  sections[at].replaceChildren(...figures.map((each) => each.node));
  figures.forEach((each, number) => each.draw(charts[number]));
});
