// The pictures of the message that is being written. Each is a name and a data: URL.

import { $, announce, element } from "./dom.js";

const SENT_AS_THEY_ARE = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const SMALL_BYTES = 2 ** 19;
const SPARE_PIXELS = 3; // times the model's budget, so that its own resizing has detail to work on

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name, title: name });

export class Attachments {
  #pixels = 0;
  #adding = 0;
  pictures = [];

  /** `complain` gets a sentence, or "" when all is well. `sift` takes the files it can use. */
  constructor(complain, sift) {
    Object.assign(this, { complain, sift });
    const chooser = $("#picture-files");
    $("#attach").onclick = () => chooser.click();
    chooser.onchange = () => {
      this.#add([...chooser.files]);
      chooser.value = ""; // so that the same file can be chosen again
    };
    document.onpaste = (event) => {
      const { files, types } = event.clipboardData;
      // Office programs copy a text together with a picture of it.
      const isText = types.includes("text/plain") && types.includes("text/html");
      if (!files.length || isText) return;
      event.preventDefault();
      this.#add([...files]);
    };
    // Left to itself, the browser would leave the page to show a dropped file.
    const hasFiles = (event) => event.dataTransfer.types.includes("Files");
    document.ondragover = (event) => void (hasFiles(event) && event.preventDefault());
    document.ondrop = (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault();
      this.#add([...event.dataTransfer.files]);
    };
  }

  get isLoading() {
    return this.#adding > 0;
  }

  /** Pictures are offered while one of these models sees. */
  offerFor(models) {
    this.#pixels = Math.max(0, ...models.map((model) => model.pixels));
    $("#attach").hidden = !this.#pixels;
  }

  show(pictures) {
    this.pictures = pictures;
    $("#attached").replaceChildren(...pictures.map((picture) => this.#item(picture)));
  }

  async #add(given) {
    const files = this.sift(given);
    if (!files.length) return;
    this.complain(this.#pixels ? "" : NONE_SEES);
    if (!this.#pixels) return;
    this.#adding++;
    for (const file of files) {
      try {
        const url = await dataUrl(await fitted(file, SPARE_PIXELS * this.#pixels));
        this.show([...this.pictures, { name: file.name, url }]);
        announce(`Attached ${file.name}.`);
      } catch {
        const fix = file.type.startsWith("video/") ? "Qiln reads no video" : "Give a JPEG or PNG";
        this.complain(`${file.name} is not a picture that this browser can read. ${fix}.`);
      }
    }
    this.#adding--;
    $("#message").focus();
  }

  #item(picture) {
    const remove = element("button", { type: "button", ariaLabel: `Remove ${picture.name}` }, ["×"]);
    remove.onclick = () => {
      this.show(this.pictures.filter((other) => other !== picture));
      this.complain("");
      $("#message").focus();
    };
    return element("li", {}, [thumbnail(picture), remove]);
  }
}

export const NONE_SEES = "None of the ticked models can see pictures.";

/** A large photo is scaled down, since every later message carries it again. */
async function fitted(file, mostPixels) {
  const bitmap = await createImageBitmap(file); // upright, as its EXIF data says
  if (file.size <= SMALL_BYTES && SENT_AS_THEY_ARE.includes(file.type)) return file;
  const scale = Math.min(1, Math.sqrt(mostPixels / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = new OffscreenCanvas(width, height);
  const context = canvas.getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    Object.assign(reader, { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}
