// Show the maps that viewer.py encodes. The overlay holds palette indices, with 0 transparent.
"use strict";
(() => {
  const getElement = (name) => document.getElementById(`viewer-${name}`);
  const data = JSON.parse(getElement("data").textContent);
  const formatNumber = (value) => String(Number(value.toPrecision(3)));
  let viewer, map, scene, codes;
  let queue = Promise.resolve();

  async function decodeBytes(text) {
    const compressed = new Blob([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))]);
    const stream = compressed.stream().pipeThrough(new DecompressionStream("deflate"));
    return new Uint8Array(await new Response(stream).arrayBuffer());
  }

  function getValue(code) {
    return map.low + ((code - 2) / map.levelCount) * (map.high - map.low);
  }

  function formatCode(code) {
    if (code === 0) return "no value";
    if (code === 1) return `below ${formatNumber(map.low)} ${map.units}`;
    if (code === map.levelCount + 3) return `above ${formatNumber(map.high)} ${map.units}`;
    // No digit is finer than the levels.
    const step = 10 ** Math.ceil(Math.log10((map.high - map.low) / map.levelCount));
    return `${formatNumber(Math.round(getValue(code) / step) * step)} ${map.units}`;
  }

  function showLocation() {
    if (!codes) return;
    const [i, j, k] = scene.shape.map((length, axis) =>
      Math.min(Math.max(Math.floor(viewer.scene.crosshairPos[axis] * length), 0), length - 1));
    const position = scene.affine.map((row) => row[0] * i + row[1] * j + row[2] * k + row[3]);
    const prefix = scene.hasOrientation ? `(${position.map(formatNumber).join(", ")}) mm: ` : "";
    const code = codes[i + scene.shape[0] * (j + scene.shape[1] * k)];
    getElement("location").textContent = prefix + formatCode(code);
  }

  function updateOverlay() {
    if (!codes) return;
    const threshold = Number(getElement("threshold").value) || 0;
    const indices = Uint8Array.from({ length: map.levelCount + 4 }, (_, code) =>
      code === 0 || Math.abs(getValue(code)) < threshold
        ? 0
        : Math.min(Math.max(Math.round(3 + (252 * (code - 2)) / map.levelCount), 3), 255));
    const overlay = viewer.volumes[1];
    for (let voxel = 0; voxel < codes.length; voxel++) overlay.img[voxel] = indices[codes[voxel]];
    overlay.cal_min = 0;
    overlay.cal_max = 255;
    viewer.setOpacity(1, Number(getElement("opacity").value));
  }

  async function addVolume(name, encodedHeader, voxels) {
    const url = await new Blob([await decodeBytes(encodedHeader), voxels]).arrayBuffer();
    viewer.addVolume(await niivue.NVImage.loadFromUrl({ url, name, colormap: "gray" }));
  }

  async function showMap(index, keepsPosition) {
    codes = null;
    map = data.maps[index];
    if (scene !== data.scenes[map.scene]) {
      scene = data.scenes[map.scene];
      keepsPosition = false;
      for (const volume of [...viewer.volumes].reverse()) viewer.removeVolume(volume);
      viewer.setIsOrientationTextVisible(scene.hasOrientation);
      await addVolume("anatomy.nii", scene.anatomyHeader, await decodeBytes(scene.anatomy));
      await addVolume("map.nii", scene.mapHeader, new Uint8Array(scene.shape.reduce((a, b) => a * b)));
    }
    const palette = await decodeBytes(map.palette);
    const I = [...Array(256).keys()];
    const getChannel = (channel) =>
      I.map((index) => palette[4 * Math.round((Math.max(index - 3, 0) * 255) / 252) + channel]);
    const [R, G, B] = [0, 1, 2].map(getChannel);
    viewer.addColormap("map", { R, G, B, I, A: I.map((index) => (index < 2 ? 0 : 255)) });
    viewer.volumes[1].colormap = "map";
    const stops = I.slice(3).map((index) => `rgb(${R[index]} ${G[index]} ${B[index]})`);
    getElement("bar").style.background = `linear-gradient(to right, ${stops})`;
    getElement("low").textContent = formatNumber(map.low);
    getElement("high").textContent = `${formatNumber(map.high)} ${map.units}`;
    getElement("threshold").value = formatNumber(map.threshold);
    codes = new Uint16Array((await decodeBytes(map.codes)).buffer);
    if (!keepsPosition) centreCrosshair();
    updateOverlay();
    showLocation();
  }

  function centreCrosshair() {
    viewer.scene.crosshairPos = map.position.map((index, axis) => (index + 0.5) / scene.shape[axis]);
  }

  function enqueue(task) {
    queue = queue.then(task).catch((error) => {
      getElement("location").textContent = `The viewer failed (it needs WebGL 2): ${error.message}`;
      getElement("frame").hidden = true;
    });
  }

  enqueue(async () => {
    viewer = new niivue.Niivue({
      sliceType: niivue.SLICE_TYPE.MULTIPLANAR,
      multiplanarLayout: niivue.MULTIPLANAR_TYPE.ROW,
      multiplanarShowRender: niivue.SHOW_RENDER.NEVER,
      isRadiologicalConvention: true,
      sagittalNoseLeft: true,
      isNearestInterpolation: true,
      showAllOrientationMarkers: true,
      fontColor: [1, 1, 1, 1],
      logLevel: "error",
      dragAndDropEnabled: false,
      crosshairColor: [0.2, 1, 0.3, 1],
      crosshairWidth: 0.3,
      crosshairWidthUnit: "percent",
      crosshairGap: 6,
    });
    viewer.onLocationChange = showLocation;
    await viewer.attachToCanvas(getElement("canvas"), false);
    getElement("map").value = data.firstIndex;
    await showMap(data.firstIndex, false);
  });
  getElement("map").onchange = (event) => enqueue(() => showMap(Number(event.target.value), true));
  getElement("threshold").oninput = getElement("opacity").oninput = updateOverlay;
  getElement("centre").onclick = () =>
    enqueue(() => {
      centreCrosshair();
      viewer.drawScene();
      showLocation();
    });
})();
