// Projects 3D polylines into an SVG. The angles outlive the element, so a new path keeps them.
{
  let yaw = 0.35; // radians
  let pitch = 0.5;

  customElements.define("camera-preview", class extends HTMLElement {
    connectedCallback() {
      let lastDragEvent = null;
      this.onpointerdown = (event) => {
        lastDragEvent = event;
        this.setPointerCapture(event.pointerId);
      };
      this.onpointerup = this.onpointercancel = () => (lastDragEvent = null);
      this.onpointermove = (event) => {
        if (!lastDragEvent) return;
        yaw -= (event.clientX - lastDragEvent.clientX) / 100;
        pitch += (event.clientY - lastDragEvent.clientY) / 100;
        pitch = Math.max(-1.5, Math.min(1.5, pitch));
        lastDragEvent = event;
        this.draw();
      };
      // The page may reuse the element, and replace only its children.
      new MutationObserver(() => this.draw()).observe(this, {
        subtree: true, childList: true, attributeFilter: ["data-points"],
      });
      this.draw();
    }

    // Projects each shape's data-points orthographically, and fits the viewBox around them.
    draw() {
      const xs = [], ys = [];
      for (const shape of this.querySelectorAll("[data-points]")) {
        const projected = JSON.parse(shape.dataset.points).map(([right, ahead, up]) => {
          const depth = ahead * Math.cos(yaw) - right * Math.sin(yaw);
          const x = right * Math.cos(yaw) + ahead * Math.sin(yaw);
          const y = -up * Math.cos(pitch) - depth * Math.sin(pitch);
          xs.push(x);
          ys.push(y);
          return [x, y];
        });
        shape.setAttribute("points", projected.join(" "));
      }
      const margin = 0.1;
      const left = Math.min(...xs) - margin;
      const top = Math.min(...ys) - margin;
      const box = [left, top, Math.max(...xs) + margin - left, Math.max(...ys) + margin - top];
      this.querySelector("svg")?.setAttribute("viewBox", box.join(" "));
    }
  });
}
