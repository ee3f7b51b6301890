"""Names that are plainly anatomy, and so identify nobody."""

import re

WORDS = """
    left right anterior posterior superior inferior medial lateral upper middle lower internal external common whole
    abdominal cervical thoracic lumbar sacral pelvic pulmonary renal hepatic splenic femoral iliac portal coronary
    optic oral nasal spinal salivary lacrimal submandibular pharyngeal urinary seminal brachial temporal small large
    grey gray white enhancing necrotic primary and of
    adrenal airway amygdala anus aorta artery atrium bladder body bone bowel brain breast bronchus bulb canal capsule
    carotid cartilage cava cavity cerebellum chest chiasm clavicle cochlea colon constrictor cord core cortex cyst
    duct duodenum edema esophagus eye fat femur gall gland glottis head heart hip hippocampus humerus kidney larynx
    lens lesion lip liver lobe lung lymph mandible matter metastasis muscle myocardium neck nerve node nodule oedema
    oesophagus orbit ovary pancreas parotid pelvis penile peripheral pituitary plexus prostate rectum rib sacrum
    scapula sigmoid skin skull spine spleen stem sternum stomach thalamus thyroid tongue trachea transition tumor
    tumour ureter urethra uterus vein vena ventricle vertebra vertebrae vesicle vessel wall zone
"""
WORD = "(" + "|".join(WORDS.split()) + ")s?"
SIDE = r"(l|r|lt|rt)"
LEVEL = r"[ctls]?\d{1,2}"
TARGET = r"(gtv|ctv|itv|ptv)[pn]?(\d{1,2}|\d\d[05]0)?"
ANATOMY = rf"{SIDE}?({WORD}){{1,6}}({SIDE}|{LEVEL})?|{TARGET}|{LEVEL}|label\d{{1,2}}"


def is_anatomy(folded: str) -> bool:
    """Whether a folded name is only common words of anatomy, with a side, a level or a dose."""
    return re.fullmatch(ANATOMY, folded) is not None
