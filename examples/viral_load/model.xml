<?xml version="1.0" encoding="UTF-8"?>
<sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4">
  <model id="viral_load">
    <listOfParameters>
      <!-- Per ml: infected cells, infectious virus, and the inert virus made under the drug. -->
      <parameter id="cells" value="15061.32075" constant="false"/>
      <parameter id="infectious" value="1860000" constant="false"/>
      <parameter id="inert" value="0" constant="false"/>
      <!-- Rates are per day. A dying cell has made `burst` copies. -->
      <parameter id="infection" value="0.00429"/>
      <parameter id="burst" value="480"/>
      <parameter id="clearance"/>
      <parameter id="death"/>
    </listOfParameters>
    <listOfRules>
      <rateRule variable="cells">
        <math xmlns="http://www.w3.org/1998/Math/MathML">
          <apply><minus/>
            <apply><times/> <ci>infection</ci> <ci>infectious</ci></apply>
            <apply><times/> <ci>death</ci> <ci>cells</ci></apply>
          </apply>
        </math>
      </rateRule>
      <rateRule variable="infectious">
        <math xmlns="http://www.w3.org/1998/Math/MathML">
          <apply><times/> <cn>-1</cn> <ci>clearance</ci> <ci>infectious</ci></apply>
        </math>
      </rateRule>
      <rateRule variable="inert">
        <math xmlns="http://www.w3.org/1998/Math/MathML">
          <apply><minus/>
            <apply><times/> <ci>burst</ci> <ci>death</ci> <ci>cells</ci></apply>
            <apply><times/> <ci>clearance</ci> <ci>inert</ci></apply>
          </apply>
        </math>
      </rateRule>
    </listOfRules>
  </model>
</sbml>
