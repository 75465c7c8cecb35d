// A line plot of the last two minutes. Its legend shows each figure over that whole window.
"use strict";

const WINDOW_SECONDS = 120;
const LONGEST_POLL_SECONDS = 4;
const FRAME = { width: 300, height: 160, left: 50, right: 294, top: 8, bottom: 138 };

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

class Plot {
  // `series` maps each line's name to a function of an Interval. The y axis reaches at least `minTop`.
  constructor(figure, format, minTop, series) {
    Object.assign(this, { format, minTop, series, points: [] });
    const label = figure.querySelector("h2").textContent;
    this.picture = svg("svg", { viewBox: `0 0 ${FRAME.width} ${FRAME.height}`, role: "img", "aria-label": label });
    this.legend = html("figcaption", {});
    figure.append(this.picture, this.legend);
    this.draw(0);
  }

  clear() {
    this.points = [];
    this.draw(0);
  }

  // Adds a point from a pair of scrapes. Null leaves a gap in the line.
  add(pair) {
    const [now, interval] = [performance.now() / 1000, new Interval(pair ? [pair] : [])];
    const values = Object.values(this.series).map((read) => read(interval));
    this.points = this.points.filter((point) => point.seconds > now - WINDOW_SECONDS);
    this.points.push({ seconds: now, pair, values, follows: interval.seconds < LONGEST_POLL_SECONDS });
    this.draw(now);
  }

  draw(now) {
    const top = roundUp(Math.max(this.minTop, ...this.points.flatMap((point) => point.values).filter(Number.isFinite)));
    const x = (seconds) => FRAME.right - ((now - seconds) / WINDOW_SECONDS) * (FRAME.right - FRAME.left);
    const y = (value) => FRAME.bottom - (value / top) * (FRAME.bottom - FRAME.top);
    const axes = [0, top / 2, top].flatMap((value) => [
      svg("line", { x1: FRAME.left, x2: FRAME.right, y1: y(value), y2: y(value) }),
      svg("text", { x: FRAME.left - 6, y: y(value) + 4, "text-anchor": "end" }, this.format(value)),
    ]);
    axes.push(
      svg("text", { x: FRAME.left, y: FRAME.height - 6 }, `${WINDOW_SECONDS / 60} min ago`),
      svg("text", { x: FRAME.right, y: FRAME.height - 6, "text-anchor": "end" }, "now"),
    );

    const [lines, captions] = [[], []];
    const whole = new Interval(this.points.map((point) => point.pair).filter(Boolean));
    Object.entries(this.series).forEach(([name, read], index) => {
      const values = this.points.map((point) => point.values[index]);
      const isJoined = (place) => this.points[place]?.follows && Number.isFinite(values[place - 1] + values[place]);
      let [line, dots] = ["", ""];
      values.forEach((value, place) => {
        if (!Number.isFinite(value)) return;
        const spot = `${x(this.points[place].seconds).toFixed(1)} ${y(value).toFixed(1)}`;
        const [joined, continued] = [place, place + 1].map(isJoined);
        line += (joined ? "L" : "M") + spot;
        if (!joined && !continued) dots += `M${spot}h0`;
      });
      const [tone, figure] = [`series-${index}`, read(whole)];
      lines.push(svg("path", { class: tone, d: line }), svg("path", { class: `${tone} dots`, d: dots }));
      captions.push(html("span", { class: tone }, `${name} ${Number.isFinite(figure) ? this.format(figure) : "–"}`));
    });
    this.picture.replaceChildren(...axes, ...lines);
    updateChildren(this.legend, [...captions, html("span", { class: "quiet" }, "over the plot")]);
  }
}
